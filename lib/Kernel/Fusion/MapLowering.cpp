#include "MapLowering.h"

#include "dialects/kernel/ScalarCalls.h"
#include "dialects/te/Scalar.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

Tile kernel::createSplat(OpBuilder &builder, Location loc, Type type, uint32_t bits) {
  Attribute value = builder.getI32IntegerAttr(int32_t(bits));
  if (isa<FloatType>(type))
    value = builder.getFloatAttr(builder.getF32Type(), APFloat(llvm::bit_cast<float>(bits)));
  return Tile(SplatOp::create(builder, loc, value));
}

static SmallVector<Value, 4> getInputs(Operation *op) {
  std::optional<ScalarCall> call = selectCall(op);
  return call ? call->operands : SmallVector<Value, 4>(op->getOperands());
}

static Tile lowerScalarOp(OpBuilder &builder, Operation *op, const DenseMap<Value, Tile> &lowered) {
  auto inputs =
      llvm::map_to_vector(getInputs(op), [&](Value input) { return lowered.at(input).getValue(); });
  if (std::optional<ScalarCall> call = selectCall(op))
    return Tile(ComputeOp::create(builder, op->getLoc(), call->function, inputs));
  if (inputs.empty())
    return createSplat(builder, op->getLoc(), op->getResult(0).getType(), getConstantBits(op));
  // A boolean is held as an integer already.
  if (getScalarKind(op) == ScalarKind::ExtUI)
    return Tile(inputs.front());
  Comparison holds(op);
  Type type = op->getOperand(0).getType();
  return Tile(CompareOp::create(builder, op->getLoc(), inputs[0], inputs[1],
                                type.isF32() ? type : builder.getIntegerType(32, holds.isSigned),
                                holds.less, holds.equal, holds.greater, holds.unordered));
}

Tile kernel::lowerMapResult(OpBuilder &builder, OpResult result, DenseMap<Value, Tile> &lowered,
                            function_ref<Tile(OpOperand &)> getOperand) {
  auto map = cast<MapOp>(result.getOwner());
  Value yielded = map.getYielded()[result.getResultNumber()];
  DenseSet<Value> needed = {yielded};
  auto isMissing = [&](Value value) { return needed.contains(value) && !lowered.contains(value); };
  auto body = map.getBody()->without_terminator();
  for (Operation &op : llvm::reverse(body))
    if (isMissing(op.getResult(0)))
      needed.insert_range(getInputs(&op));

  for (auto [argument, operand] :
       llvm::zip_equal(map.getBody()->getArguments(), map->getOpOperands()))
    if (isMissing(argument))
      lowered.try_emplace(argument, getOperand(operand));
  for (Operation &op : body)
    if (isMissing(op.getResult(0)))
      lowered.try_emplace(op.getResult(0), lowerScalarOp(builder, &op, lowered));
  return lowered.at(yielded);
}
