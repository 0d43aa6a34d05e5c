#include "dialects/kernel/ScalarCalls.h"

#include "dialects/te/Scalar.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

/// The op of this kind that defines `value`, or null.
static Operation *match(Value value, ScalarKind kind) {
  Operation *op = value ? value.getDefiningOp() : nullptr;
  return op && getScalarKind(op) == kind ? op : nullptr;
}

/// `x`, if `divide` is `1 / (1 + exp(-x))`.
static Value matchSigmoid(Operation *divide) {
  Operation *sum = match(divide->getOperand(1), ScalarKind::Add);
  if (!sum || !matchPattern(divide->getOperand(0), m_OneFloat()))
    return {};
  unsigned one = matchPattern(sum->getOperand(1), m_OneFloat()) ? 1 : 0;
  Operation *power = match(sum->getOperand(1 - one), ScalarKind::Exp);
  Operation *negate = power ? match(power->getOperand(0), ScalarKind::Neg) : nullptr;
  return negate && matchPattern(sum->getOperand(one), m_OneFloat()) ? negate->getOperand(0)
                                                                    : Value();
}

std::optional<ScalarCall> kernel::selectCall(Operation *op) {
  auto call = [&](Function function) { return ScalarCall{function, op->getOperands()}; };
  switch (*getScalarKind(op)) {
  case ScalarKind::Constant:
  case ScalarKind::Compare:
  case ScalarKind::ExtUI:
    return std::nullopt;
  case ScalarKind::Select: {
    Operation *compare = match(op->getOperand(0), ScalarKind::Compare);
    if (!compare || !compare->getOperand(0).getType().isF32())
      return call(Function::Select);
    if (Comparison holds(compare); holds.less || holds.equal || !holds.greater || holds.unordered)
      return call(Function::Select);
    return ScalarCall{
        Function::IfGreater,
        {compare->getOperand(0), compare->getOperand(1), op->getOperand(1), op->getOperand(2)}};
  }
  case ScalarKind::Div:
    if (!mayApproximate(op))
      return call(Function::Div);
    if (Value x = matchSigmoid(op))
      return ScalarCall{Function::Sigmoid, {x}};
    return call(Function::QuickDiv);
  case ScalarKind::Tanh:
    return call(mayApproximate(op) ? Function::QuickTanh : Function::Tanh);
  case ScalarKind::Add:
    return call(Function::Add);
  case ScalarKind::Sub:
    return call(Function::Sub);
  case ScalarKind::Mul:
    return call(Function::Mul);
  case ScalarKind::Neg:
    return call(Function::Neg);
  case ScalarKind::Fma:
    return call(Function::Fma);
  case ScalarKind::Maximum:
    return call(Function::Maximum);
  case ScalarKind::Minimum:
    return call(Function::Minimum);
  case ScalarKind::MaxNum:
    return call(Function::Max);
  case ScalarKind::MinNum:
    return call(Function::Min);
  case ScalarKind::Abs:
    return call(Function::Abs);
  case ScalarKind::Sqrt:
    return call(Function::Sqrt);
  case ScalarKind::Rsqrt:
    return call(Function::Rsqrt);
  case ScalarKind::Exp:
    return call(Function::Exp);
  case ScalarKind::Log:
    return call(Function::Log);
  case ScalarKind::Log1p:
    return call(Function::Log1p);
  case ScalarKind::Pow:
    return call(Function::Pow);
  case ScalarKind::Erf:
    return call(Function::Erf);
  case ScalarKind::Sin:
    return call(mayApproximate(op) ? Function::QuickSin : Function::Sin);
  case ScalarKind::Cos:
    return call(mayApproximate(op) ? Function::QuickCos : Function::Cos);
  case ScalarKind::AddI:
    return call(Function::AddI);
  case ScalarKind::SubI:
    return call(Function::SubI);
  case ScalarKind::MulI:
    return call(Function::MulI);
  case ScalarKind::MaxSI:
    return call(Function::MaxI);
  case ScalarKind::MinSI:
    return call(Function::MinI);
  case ScalarKind::And:
    return call(Function::And);
  case ScalarKind::Or:
    return call(Function::Or);
  case ScalarKind::Xor:
    return call(Function::Xor);
  case ScalarKind::SIToFP:
    return call(Function::FromI32);
  case ScalarKind::UIToFP:
    return call(Function::FromU32);
  }
  llvm_unreachable("unknown scalar op");
}
