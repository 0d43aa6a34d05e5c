// Where a function has a kink, the gradient is the one that PyTorch gives.

#include "ScalarDerivatives.h"

#include "mlir/IR/Matchers.h"

#include <numbers>

using namespace mlir;
using namespace mlir::te;
using enum ScalarKind;

static std::optional<float> getConstant(Scalar scalar) {
  FloatAttr constant;
  if (!matchPattern(scalar.getValue(), m_Constant(&constant)))
    return std::nullopt;
  return constant.getValue().convertToFloat();
}

/// The derivative of base^exponent by its base. It is 0 for an exponent of 0, whatever the base.
static ScalarOperand getPowerSlope(Scalar base, Scalar exponent) {
  std::optional<float> known = getConstant(exponent);
  if (!known)
    return select(isEqual(exponent, 0.0f), 0.0f, exponent * apply(Pow, {base, exponent - 1.0f}));
  if (*known == 0 || *known == 1)
    return *known;
  return exponent * (*known == 2 ? base : apply(Pow, {base, *known - 1}));
}

Scalars te::differentiateScalarOp(Operation *op, Scalar grad) {
  auto getOperand = [&](unsigned index) {
    return index < op->getNumOperands() ? Scalar(op->getOperand(index)) : Scalar();
  };
  Scalar a = getOperand(0), b = getOperand(1), y(op->getResult(0));
  auto likeOp = [&](Scalar result) { return mayApproximate(op) ? approximate(result) : result; };
  auto divide = [&](Scalar x, Scalar by) { return likeOp(x / by); };

  ScalarKind kind = *getScalarKind(op);
  switch (kind) {
  case Add:
    return {grad, grad};
  case Sub:
    return {grad, -grad};
  case Neg:
    return {-grad};
  case Mul:
    return {grad * b, grad * a};
  case Fma:
    return {grad * b, grad * a, grad};
  case Div: {
    // A reciprocal has made the only division that is needed.
    Scalar quotient = getConstant(a) == 1.0f ? grad * y : divide(grad, b);
    return {quotient, -(quotient * y)};
  }
  // Not by a product with 0 or 1, which would make a NaN of an infinite gradient.
  case Select:
    return {Scalar(), select(a, grad, 0.0f), select(a, 0.0f, grad)};
  // Operands that tie share the gradient.
  case Maximum:
  case Minimum: {
    Scalar share = select(isEqual(a, b), grad * 0.5f, grad);
    Scalar unlessAbove = select(isGreater(a, b), 0.0f, share);
    Scalar unlessBelow = select(isGreater(b, a), 0.0f, share);
    return kind == Maximum ? Scalars{unlessBelow, unlessAbove} : Scalars{unlessAbove, unlessBelow};
  }
  // The first operand wins a tie.
  case MaxNum:
  case MinNum: {
    Scalar isFirst = isEqual(y, a);
    return {select(isFirst, grad, 0.0f), select(isFirst, 0.0f, grad)};
  }
  case Abs:
    return {select(isGreater(a, 0.0f), grad, select(isGreater(0.0f, a), -grad, 0.0f))};
  case Sqrt:
    return {grad * 0.5f * apply(Rsqrt, {a})};
  case Rsqrt:
    return {grad * -0.5f * (y * y * y)};
  case Exp:
    return {grad * y};
  case Log:
    return {divide(grad, a)};
  case Log1p:
    return {divide(grad, a + 1.0f)};
  case Pow: {
    // A power of 0 does not move with an exponent that is not negative.
    Scalar slope = y * apply(Log, {a});
    return {grad * getPowerSlope(a, b),
            grad * select(isEqual(a, 0.0f), select(isGreater(0.0f, b), slope, 0.0f), slope)};
  }
  case Tanh:
    return {grad * fma(-y, y, 1.0f)};
  case Erf:
    return {grad * (2 * std::numbers::inv_sqrtpi_v<float>)*apply(Exp, {-(a * a)})};
  case Sin:
    return {grad * likeOp(apply(Cos, {a}))};
  case Cos:
    return {-(grad * likeOp(apply(Sin, {a})))};
  case Constant:
  case Compare:
  case AddI:
  case SubI:
  case MulI:
  case MaxSI:
  case MinSI:
  case And:
  case Or:
  case Xor:
  case ExtUI:
  case SIToFP:
  case UIToFP:
    return Scalars(op->getNumOperands());
  }
  llvm_unreachable("unknown scalar op");
}
