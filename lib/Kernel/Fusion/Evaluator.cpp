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
          .Case<ZerosOp, ReadScaleOp, ComputeScaleOp, GlobalScaleOp, ConvertOp, CopyOp, ConcatOp,
                DequantizeOp, PermuteOp, AddOp, DropoutOp, RopeOp, NormOp, NormGradOp, ActivationOp,
                ActivationGradOp>([&](auto typed) { return evaluate(typed, corner); });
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
  if (scope.isFused(operand)) {
    Origin origin(value);
    Tile tile =
        getUnrounded(origin.source.getDefiningOp(), {corner.row, origin.column + corner.column});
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
                     bool periodic) {
  Placement placement(value);
  auto load = LoadOp::create(builder, value.getLoc(), call.read(placement.source),
                             placement.offset + offset, rowStride, columnStride, periodic);
  load.setGrouped(hasPaddedRows(value));
  return Tile(load);
}

Tile Evaluator::loadUniform(Value buffer, int64_t offset, int64_t groupStride) {
  auto load = LoadOp::create(builder, buffer.getLoc(), buffer, offset, 0, 0);
  load.setGroupStride(groupStride);
  return Tile(load);
}

Tile Evaluator::getScale(OpOperand &operand) {
  if (scope.isFused(operand))
    return getOperand(operand);
  View view = resolveView(operand.get());
  return loadUniform(call.read(view.source), view.offset, countGroups(operand.get()) ? 1 : 0);
}

Tile Evaluator::loadScalar(Value quantized, QuantizedPart part) {
  return loadUniform(call.read(resolveView(quantized).source, part), 0,
                     hasPaddedRows(quantized) ? 1 : 0);
}

/// A norm's gamma or beta. Without a column, it repeats in each segment.
Tile Evaluator::loadAffine(Value vector, bool zeroCentered, std::optional<int64_t> column) {
  Tile loaded = load(vector, column.value_or(0), 0, 1, /*periodic=*/!column);
  return zeroCentered ? loaded + 1.0f : loaded;
}

ScaleArrayAttr Evaluator::getScaleArray(QuantizedType type, Corner corner) {
  ScaleLayout layout = getScaleLayout(type, dims);
  Order order = Order::Compact;
  SmallVector<AffineExpr> strides = {layout.rowStride, layout.columnStride};
  if (layout.swizzled) {
    order = layout.columnwise ? Order::SwizzledTransposed : Order::Swizzled;
    AffineExpr tile = builder.getAffineConstantExpr(kSwizzleLines * kSwizzleBlocks);
    strides = {layout.tiles * tile, tile};
    if (layout.perGroup)
      strides[0] = layout.size.floorDiv(getPaddedRows(type) / kGroupTileRows);
  }

  return ScaleArrayAttr::get(builder.getContext(), order, layout.rows, layout.columns,
                             AffineMapAttr::get(dims.getMap(strides)), corner.row, corner.column,
                             /*offset=*/0);
}

Tile Evaluator::loadBlockScales(Value quantized, Corner corner) {
  assert(resolveView(quantized).source == quantized && "legalization leaves no such slice");
  auto type = cast<QuantizedType>(quantized.getType());
  return Tile(LoadScalesOp::create(builder, quantized.getLoc(), call.read(quantized, kScalesPart),
                                   getScaleArray(type, corner), type.isGrouped(),
                                   getScaleLayout(type, dims).perGroup));
}

Tile Evaluator::evaluate(ZerosOp op, Corner) {
  return Tile(ConstantOp::create(builder, op.getLoc(), APFloat(0.0f)));
}

std::pair<Tile, Tile> Evaluator::loadSlot(ReadScaleOp op) {
  int64_t slot = op.getSlotAttr().getInt(), stride = countGroups(op) ? 1 : 0;
  View scales = resolveView(op.getScales());
  Tile scale = loadUniform(call.read(scales.source), scales.offset + slot, stride);
  int64_t length = op.getHistory() ? getColumns(op.getHistory().getType()) : 0;
  if (length <= 1)
    return {scale, Tile()};
  View history = resolveView(op.getHistory());
  return {scale,
          loadUniform(slots.getHistory(history.source),
                      history.offset + slot * history.pitch + length - 1, stride * history.pitch)};
}

Tile Evaluator::evaluate(ReadScaleOp op, Corner) {
  auto [scale, newest] = loadSlot(op);
  if (!op.getAmax())
    return scale;
  Tile amax = isRehearsed(op) ? loadUniform(slots.getRehearsal(op), RehearseOp::kOffset,
                                            countGroups(op) ? 1 : 0)
                              : getScale(op.getAmaxMutable()[0]);
  return compute(Function::DelayedScale, {scale, newest.getValue() ? Operand(newest) : 0.0f, amax,
                                          op.getLimit()->convertToFloat()});
}

Tile Evaluator::evaluate(ComputeScaleOp op, Corner) {
  return computeScale(op, getScale(op.getAmaxMutable()));
}

Tile Evaluator::evaluate(GlobalScaleOp op, Corner) {
  Tile lhs = loadScalar(op.getLhs(), kAmaxPart);
  return getGlobalScale(lhs, loadScalar(op.getRhs(), kAmaxPart));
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
  QuantizedType type = op.getInput().getType();
  if (type.isPerTensor())
    return codes * loadScalar(op.getInput(), kScalesPart);
  Tile scale = loadBlockScales(op.getInput(), corner);
  if (type.isFp4() && !op.getBlocksOnly())
    scale = decodeFp4Scale(scale, loadScalar(op.getInput(), kAmaxPart));
  return codes * scale;
}

/// te-form-kernels has replaced `rows` by its inverse, and made the weights dense.
Tile Evaluator::evaluate(PermuteOp op, Corner corner) {
  auto gather = [&](Tile loaded, ArrayRef<Dim> rows, int64_t copies) {
    auto load = loaded.getValue().getDefiningOp<LoadOp>();
    AffineMap count = dims.getMap(dims.getElements(rows));
    load.getSourcesMutable().assign(call.read(op.getRows()));
    load.setGatherAttr(
        GatherAttr::get(op.getContext(), AffineMapAttr::get(count), copies, corner.row));
    return loaded;
  };
  Type choices = op.getRows().getType();
  Tile x = gather(load(op.getInput(), corner.column, Placement(op.getInput()).rowStride, 1),
                  getRowShape(choices), getColumns(choices));
  return op.getWeights() ? x * gather(load(op.getWeights(), 0, 1, 0), getShape(choices), 1) : x;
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

RowStatistics Evaluator::getStatistics(NormOp op, Corner corner) {
  Value stored = scope.getStatistics(op);
  if (!stored)
    return measureRows(getNormSettings(op), getOperand(op.getInputMutable(), corner));
  int64_t count = getColumns(stored.getType());
  Tile inverseDeviation = load(stored, corner.row * count, count, 0);
  return {inverseDeviation, count == 1 ? Tile() : load(stored, corner.row * count + 1, count, 0)};
}

Tile Evaluator::evaluate(NormOp op, Corner corner) {
  Tile x = getOperand(op.getInputMutable(), corner);
  Tile normalized = normalize(x, getStatistics(op, corner));
  std::optional<int64_t> column =
      scope.getStatistics(op) ? std::optional(corner.column) : std::nullopt;
  Tile gamma = loadAffine(op.getGamma(), op.getZeroCentered(), column);
  if (!op.getBeta())
    return gamma * normalized;
  return fma(gamma, normalized, loadAffine(op.getBeta(), /*zeroCentered=*/false, column));
}

NormGradients Evaluator::getNormGradients(NormGradOp op, Corner corner) {
  Tile grad = getOperand(op.getGradMutable(), corner);
  Tile x = getOperand(op.getInputMutable(), corner);
  return differentiateNorm(getNormSettings(op), grad, x,
                           loadAffine(op.getGamma(), op.getZeroCentered()));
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
