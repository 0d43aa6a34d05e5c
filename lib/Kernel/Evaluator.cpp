#include "Evaluator.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

Tile Evaluator::getUnrounded(Operation *op, Corner corner) {
  std::tuple key(op, corner.row, corner.column);
  if (auto found = known.find(key); found != known.end())
    return found->second;
  Tile tile =
      TypeSwitch<Operation *, Tile>(op)
          .Case<ZerosOp, ReadScaleOp, ComputeScaleOp, ConvertOp, CopyOp, ConcatOp, DequantizeOp,
                AddOp, DropoutOp, RopeOp, NormOp, NormGradOp, ActivationOp, ActivationGradOp>(
              [&](auto typed) { return evaluate(typed, corner); });
  known.try_emplace(key, tile);
  return tile;
}

/// Whether a tile is known to hold only values of `format`.
static bool isExactIn(Type format, Tile tile) {
  if (auto load = tile.getValue().getDefiningOp<LoadOp>())
    return load.getBuffer().getType().getElementType() == format;
  auto round = tile.getValue().getDefiningOp<RoundOp>();
  return round && round.getFormat() == format;
}

Tile Evaluator::getOperand(OpOperand &operand, Corner corner) {
  Value value = operand.get();
  if (isFused(operand)) {
    Tile tile = getUnrounded(skipReshapes(value).getDefiningOp(), corner);
    Type format = getElementType(value.getType());
    return isExactIn(format, tile) ? tile : roundTo(format, tile);
  }
  if (getShape(value.getType()).empty())
    return load(value, 0, 0, 0);
  Placement placement(value);
  return load(value, corner.row * placement.rowStride + corner.column * placement.columnStride,
              placement.rowStride, placement.columnStride);
}

Tile Evaluator::load(Value value, int64_t offset, int64_t rowStride, int64_t columnStride,
                     bool periodic, unsigned part) {
  Placement placement(value);
  return Tile(LoadOp::create(builder, value.getLoc(), call.read(placement.source, part),
                             part == 0 ? placement.offset + offset : offset, rowStride,
                             columnStride, periodic));
}

Tile Evaluator::loadGamma(Value gamma, bool zeroCentered) {
  Tile loaded = load(gamma, 0, 0, 1, /*periodic=*/true);
  return zeroCentered ? loaded + 1.0f : loaded;
}

Tile Evaluator::evaluate(ZerosOp op, Corner) {
  return Tile(ConstantOp::create(builder, op.getLoc(), APFloat(0.0f)));
}

Tile Evaluator::evaluate(ReadScaleOp op, Corner) {
  return load(op.getScales(), int64_t(op.getSlot()), 0, 0);
}

Tile Evaluator::evaluate(ComputeScaleOp op, Corner) {
  return computeScale(op, getOperand(op.getAmaxMutable()));
}

Tile Evaluator::evaluate(ConvertOp op, Corner corner) {
  return getOperand(op.getInputMutable(), corner);
}

Tile Evaluator::evaluate(CopyOp op, Corner corner) {
  return getOperand(op.getInputMutable(), corner);
}

Tile Evaluator::evaluate(ConcatOp op, Corner corner) {
  bool alongColumns = int64_t(op.getAxis()) + 1 == op.getType().getRank();
  int64_t &position = alongColumns ? corner.column : corner.row;
  for (OpOperand &input : op->getOpOperands()) {
    Matrix matrix(input.get().getType());
    int64_t length = alongColumns ? matrix.columns : getMaxElements(matrix.rows);
    if (position < length)
      return getOperand(input, corner);
    position -= length;
  }
  llvm_unreachable("the corner lies outside the result");
}

Tile Evaluator::evaluate(DequantizeOp op, Corner corner) {
  Tile codes = getOperand(op.getInputMutable(), corner);
  return codes * load(op.getInput(), 0, 0, 0, /*periodic=*/false, /*part=*/1);
}

Tile Evaluator::evaluate(AddOp op, Corner corner) {
  Tile lhs = getOperand(op.getLhsMutable(), corner);
  if (isMatrixOperand(op.getRhsMutable()))
    return lhs + getOperand(op.getRhsMutable(), corner);
  return lhs + load(op.getRhs(), corner.column, 0, 1);
}

Tile Evaluator::evaluate(DropoutOp op, Corner corner) {
  Tile x = getOperand(op.getInputMutable(), corner);
  Tile bits(RandomOp::create(builder, op.getLoc(), call.read(op.getSeed()), op.getStream(),
                             corner.row, corner.column));
  return drop(op.getRate().convertToFloat(), x, bits);
}

Tile Evaluator::evaluate(RopeOp op, Corner corner) {
  Tile x = getOperand(op.getInputMutable(), corner);
  return rotate(op, x, load(op.getPositions(), corner.row, 1, 0));
}

template <class Op>
static NormSettings getNormSettings(Op op) {
  return {op.getKind(), getColumns(op.getGamma().getType()), op.getEpsilon().convertToFloat()};
}

Tile Evaluator::evaluate(NormOp op, Corner corner) {
  Tile normalized = normalize(getNormSettings(op), getOperand(op.getInputMutable(), corner));
  Tile gamma = loadGamma(op.getGamma(), op.getZeroCentered());
  if (!op.getBeta())
    return gamma * normalized;
  return fma(gamma, normalized, load(op.getBeta(), 0, 0, 1, /*periodic=*/true));
}

NormGradients Evaluator::getNormGradients(NormGradOp op, Corner corner) {
  Tile grad = getOperand(op.getGradMutable(), corner);
  Tile x = getOperand(op.getInputMutable(), corner);
  return differentiateNorm(getNormSettings(op), grad, x,
                           loadGamma(op.getGamma(), op.getZeroCentered()));
}

Tile Evaluator::evaluate(NormGradOp op, Corner corner) {
  return getNormGradients(op, corner).input;
}

Tile Evaluator::evaluate(ActivationOp op, Corner corner) {
  SmallVector<float> parameters = getActivationParameters(op.getKind(), op.getParameters());
  Tile first = activate(op.getKind(), parameters, getOperand(op.getInputMutable(), corner)).value;
  if (!isGated(op.getKind()))
    return first;
  corner.column += getColumns(op.getType());
  return first * gate(op.getKind(), parameters, getOperand(op.getInputMutable(), corner)).value;
}

Tile Evaluator::evaluate(ActivationGradOp op, Corner corner) {
  SmallVector<float> parameters = getActivationParameters(op.getKind(), op.getParameters());
  int64_t half = getColumns(op.getGrad().getType());
  bool inSecondHalf = corner.column >= half;
  corner.column %= half;
  Tile grad = getOperand(op.getGradMutable(), corner);
  Curve first = activate(op.getKind(), parameters, getOperand(op.getInputMutable(), corner));
  if (!isGated(op.getKind()))
    return first.slope * grad;
  corner.column += half;
  Curve second = gate(op.getKind(), parameters, getOperand(op.getInputMutable(), corner));
  if (!inSecondHalf)
    return first.slope * grad * second.value;
  Tile product = grad * first.value;
  return second.slope.getValue() ? product * second.slope : product;
}
