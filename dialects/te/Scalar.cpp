// The only file that knows the classes of the arith and math dialects.

#include "dialects/te/Scalar.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace mlir::te;

namespace {

struct ScalarOpInfo {
  ScalarKind kind;
  StringLiteral name;
  /// Whether every device gives the same bits.
  bool isBitExact = true;
};

using enum ScalarKind;

// The canonicalizers of these ops make no others.
constexpr ScalarOpInfo kScalarOps[] = {
    {Constant, "arith.constant"}, {Compare, "arith.cmpf"},
    {Compare, "arith.cmpi"},      {Select, "arith.select"},
    {Add, "arith.addf"},          {Sub, "arith.subf"},
    {Mul, "arith.mulf"},          {Div, "arith.divf"},
    {Neg, "arith.negf"},          {Fma, "math.fma"},
    {Maximum, "arith.maximumf"},  {Minimum, "arith.minimumf"},
    {MaxNum, "arith.maxnumf"},    {MinNum, "arith.minnumf"},
    {Abs, "math.absf"},           {Sqrt, "math.sqrt"},
    {Rsqrt, "math.rsqrt", false}, {Exp, "math.exp", false},
    {Log, "math.log", false},     {Log1p, "math.log1p", false},
    {Pow, "math.powf", false},    {Tanh, "math.tanh", false},
    {Erf, "math.erf", false},     {Sin, "math.sin", false},
    {Cos, "math.cos", false},     {AddI, "arith.addi"},
    {SubI, "arith.subi"},         {MulI, "arith.muli"},
    {MaxSI, "arith.maxsi"},       {MinSI, "arith.minsi"},
    {And, "arith.andi"},          {Or, "arith.ori"},
    {Xor, "arith.xori"},          {ExtUI, "arith.extui"},
    {SIToFP, "arith.sitofp"},     {UIToFP, "arith.uitofp"},
};

const ScalarOpInfo *findInfo(Operation *op) {
  const ScalarOpInfo *found = llvm::find_if(kScalarOps, [&](const ScalarOpInfo &info) {
    return info.name == op->getName().getStringRef();
  });
  return found == std::end(kScalarOps) ? nullptr : found;
}

/// Appends to the body of the first operand that is a scalar.
struct Appender : ImplicitLocOpBuilder {
  explicit Appender(Scalar anchor)
      : ImplicitLocOpBuilder(
            atBlockEnd(anchor.getValue().getLoc(), anchor.getValue().getParentBlock())) {}
  explicit Appender(ArrayRef<ScalarOperand> operands)
      : Appender(
            llvm::find_if(operands, [](ScalarOperand each) { return bool(each.scalar); })->scalar) {
  }

  Value materialize(ScalarOperand operand) {
    return operand.scalar ? operand.scalar.getValue()
                          : arith::ConstantOp::create(*this, getF32FloatAttr(operand.number));
  }
};

Scalar compare(arith::CmpFPredicate ofFloats, arith::CmpIPredicate ofIntegers, ScalarOperand a,
               ScalarOperand b) {
  Appender builder({a, b});
  Value lhs = builder.materialize(a), rhs = builder.materialize(b);
  if (lhs.getType().isInteger())
    return Scalar(arith::CmpIOp::create(builder, ofIntegers, lhs, rhs));
  return Scalar(arith::CmpFOp::create(builder, ofFloats, lhs, rhs));
}

} // namespace

std::optional<ScalarKind> te::getScalarKind(Operation *op) {
  const ScalarOpInfo *info = findInfo(op);
  return info ? std::optional(info->kind) : std::nullopt;
}

bool MapOp::isBitExact() {
  return llvm::all_of(getBody()->without_terminator(), [](Operation &op) {
    return findInfo(&op)->isBitExact && !mayApproximate(&op);
  });
}

uint32_t te::getConstantBits(Attribute value) {
  auto number = dyn_cast<FloatAttr>(value);
  return (number ? number.getValue().bitcastToAPInt() : cast<IntegerAttr>(value).getValue())
      .getZExtValue();
}

uint32_t te::getConstantBits(Operation *constant) {
  return getConstantBits(cast<arith::ConstantOp>(constant).getValue());
}

bool te::mayApproximate(Operation *op) {
  auto flagged = dyn_cast<arith::ArithFastMathInterface>(op);
  arith::FastMathFlagsAttr flags = flagged ? flagged.getFastMathFlagsAttr() : nullptr;
  return flags && arith::bitEnumContainsAll(flags.getValue(), arith::FastMathFlags::afn);
}

Comparison::Comparison(Operation *compare) {
  if (auto floats = dyn_cast<arith::CmpFOp>(compare)) {
    auto holds = [&](const APFloat &lhs) {
      return arith::applyCmpPredicate(floats.getPredicate(), lhs, APFloat(1.0f));
    };
    less = holds(APFloat(0.0f));
    equal = holds(APFloat(1.0f));
    greater = holds(APFloat(2.0f));
    unordered = holds(APFloat::getNaN(APFloat::IEEEsingle()));
    return;
  }
  using enum arith::CmpIPredicate;
  arith::CmpIPredicate predicate = cast<arith::CmpIOp>(compare).getPredicate();
  less = llvm::is_contained({ne, slt, sle, ult, ule}, predicate);
  equal = llvm::is_contained({eq, sle, sge, ule, uge}, predicate);
  greater = llvm::is_contained({ne, sgt, sge, ugt, uge}, predicate);
  isSigned = llvm::is_contained({slt, sle, sgt, sge}, predicate);
}

Scalar te::apply(ScalarKind kind, ArrayRef<ScalarOperand> operands) {
  Appender builder(operands);
  const ScalarOpInfo *info =
      llvm::find_if(kScalarOps, [&](const ScalarOpInfo &each) { return each.kind == kind; });
  OperationState state(builder.getLoc(), info->name);
  for (ScalarOperand operand : operands)
    state.addOperands(builder.materialize(operand));
  state.addTypes(state.operands.back().getType());
  return Scalar(builder.insert(Operation::create(state))->getResult(0));
}

Scalar te::getConstantBeside(Scalar neighbour, float number) {
  return Scalar(Appender(neighbour).materialize(number));
}

Scalar te::getIntegerBeside(Scalar neighbour, int32_t number) {
  Appender builder(neighbour);
  return Scalar(arith::ConstantOp::create(builder, builder.getI32IntegerAttr(number)));
}

Scalar te::toFloat(Scalar integer) {
  Appender builder(integer);
  return Scalar(arith::SIToFPOp::create(builder, builder.getF32Type(), integer.getValue()));
}

Scalar te::approximate(Scalar result) {
  Operation *op = result.getValue().getDefiningOp();
  op->setAttr(cast<arith::ArithFastMathInterface>(op).getFastMathAttrName(),
              arith::FastMathFlagsAttr::get(op->getContext(), arith::FastMathFlags::afn));
  return result;
}

Scalar te::isGreater(ScalarOperand a, ScalarOperand b) {
  return compare(arith::CmpFPredicate::OGT, arith::CmpIPredicate::sgt, a, b);
}

Scalar te::isEqual(ScalarOperand a, ScalarOperand b) {
  return compare(arith::CmpFPredicate::OEQ, arith::CmpIPredicate::eq, a, b);
}

Scalar te::select(Scalar condition, ScalarOperand then, ScalarOperand otherwise) {
  return apply(Select, {condition, then, otherwise});
}

Type te::getScalarType(Type tensor) {
  Type element = getElementType(tensor);
  return isa<FloatType>(element) ? Float32Type::get(tensor.getContext()) : element;
}

ValueRange te::createMap(ImplicitLocOpBuilder &builder, TypeRange results, ArrayRef<Value> operands,
                         function_ref<Scalars(ArrayRef<Scalar>)> compute) {
  auto op = MapOp::create(builder, results,
                          llvm::filter_to_vector(operands, [](Value each) { return bool(each); }));
  Block &body = op.getRegion().emplaceBlock();
  Scalars elements;
  for (Value operand : operands)
    elements.emplace_back(
        operand ? body.addArgument(getScalarType(operand.getType()), builder.getLoc()) : Value());
  auto yielded = llvm::map_to_vector(compute(elements), std::mem_fn(&Scalar::getValue));
  auto inBody = ImplicitLocOpBuilder::atBlockEnd(builder.getLoc(), &body);
  YieldOp::create(inBody, yielded);
  for (Operation &scalar : llvm::make_early_inc_range(llvm::reverse(body)))
    if (isOpTriviallyDead(&scalar))
      scalar.erase();
  return op.getResults();
}
