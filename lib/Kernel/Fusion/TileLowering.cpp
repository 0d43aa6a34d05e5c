#include "TileLowering.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

Tile TileLowering::getUnrounded(Operation *op, TileOffset offset) {
  std::tuple key(op, offset.row, offset.column);
  if (auto found = known.find(key); found != known.end())
    return found->second;
  Tile tile =
      TypeSwitch<Operation *, Tile>(op)
          .Case<ZerosOp, ReadScaleOp, ComputeScaleOp, GlobalScaleOp, ConvertOp, CopyOp, ConcatOp,
                DequantizeOp, PermuteOp, AddOp, DropoutOp, RopeOp, NormOp, NormGradOp, ActivationOp,
                ActivationGradOp>([&](auto typed) { return lower(typed, offset); });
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

Tile TileLowering::getOperand(OpOperand &operand, TileOffset offset) {
  Value value = operand.get();
  if (scope.isFused(operand)) {
    Origin origin(value);
    Tile tile =
        getUnrounded(origin.source.getDefiningOp(), {offset.row, origin.column + offset.column});
    Type format = getElementType(value.getType());
    return isExactIn(format, tile) ? tile : roundTo(format, tile);
  }
  if (getShape(value.getType()).empty())
    return load(value, 0, 0, 0);
  Placement placement(value);
  return load(value, offset.row * placement.rowStride + offset.column * placement.columnStride,
              placement.rowStride, placement.columnStride);
}

Tile TileLowering::load(Value value, int64_t offset, int64_t rowStride, int64_t columnStride,
                        bool periodic) {
  Placement placement(value);
  auto load = LoadOp::create(builder, value.getLoc(), call.read(placement.source),
                             placement.offset + offset, rowStride, columnStride, periodic);
  load.setGrouped(hasPaddedRows(value));
  return Tile(load);
}

Tile TileLowering::loadUniform(Value buffer, int64_t offset, int64_t groupStride) {
  auto load = LoadOp::create(builder, buffer.getLoc(), buffer, offset, 0, 0);
  load.setGroupStride(groupStride);
  return Tile(load);
}

Tile TileLowering::getScale(OpOperand &operand) {
  if (scope.isFused(operand))
    return getOperand(operand);
  View view = resolveView(operand.get());
  return loadUniform(call.read(view.source), view.offset, countGroups(operand.get()) ? 1 : 0);
}

Tile TileLowering::loadScalar(Value quantized, QuantizedPart part) {
  return loadUniform(call.read(resolveView(quantized).source, part), 0,
                     hasPaddedRows(quantized) ? 1 : 0);
}

/// A norm's gamma or beta. Without a column, it repeats in each segment.
Tile TileLowering::loadAffine(Value vector, bool zeroCentered, std::optional<int64_t> column) {
  Tile loaded = load(vector, column.value_or(0), 0, 1, /*periodic=*/!column);
  return zeroCentered ? loaded + 1.0f : loaded;
}

ScaleArrayAttr TileLowering::getScaleArray(QuantizedType type, TileOffset offset) {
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
                             AffineMapAttr::get(dims.getMap(strides)), offset.row, offset.column,
                             /*offset=*/0);
}

Tile TileLowering::loadBlockScales(Value quantized, TileOffset offset) {
  assert(resolveView(quantized).source == quantized && "legalization leaves no such slice");
  auto type = cast<QuantizedType>(quantized.getType());
  return Tile(LoadScalesOp::create(builder, quantized.getLoc(), call.read(quantized, kScalesPart),
                                   getScaleArray(type, offset), type.isGrouped(),
                                   getScaleLayout(type, dims).perGroup));
}

Tile TileLowering::lower(ZerosOp op, TileOffset) {
  return Tile(ConstantOp::create(builder, op.getLoc(), APFloat(0.0f)));
}

std::pair<Tile, Tile> TileLowering::loadSlot(ReadScaleOp op) {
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

Tile TileLowering::lower(ReadScaleOp op, TileOffset) {
  auto [scale, newest] = loadSlot(op);
  if (!op.getAmax())
    return scale;
  Tile amax = isRehearsed(op) ? loadUniform(slots.getRehearsal(op), RehearseOp::kOffset,
                                            countGroups(op) ? 1 : 0)
                              : getScale(op.getAmaxMutable()[0]);
  return compute(Function::DelayedScale, {scale, newest.getValue() ? Operand(newest) : 0.0f, amax,
                                          op.getLimit()->convertToFloat()});
}

Tile TileLowering::lower(ComputeScaleOp op, TileOffset) {
  return computeScale(op, getScale(op.getAmaxMutable()));
}

Tile TileLowering::lower(GlobalScaleOp op, TileOffset) {
  Tile lhs = loadScalar(op.getLhs(), kAmaxPart);
  return getGlobalScale(lhs, loadScalar(op.getRhs(), kAmaxPart));
}

Tile TileLowering::lower(ConvertOp op, TileOffset offset) {
  return getOperand(op.getInputMutable(), offset);
}

Tile TileLowering::lower(CopyOp op, TileOffset offset) {
  return getOperand(op.getInputMutable(), offset);
}

Tile TileLowering::lower(ConcatOp op, TileOffset offset) {
  bool alongColumns = int64_t(op.getAxis()) + 1 == op.getType().getRank();
  int64_t &position = alongColumns ? offset.column : offset.row;
  for (OpOperand &input : op->getOpOperands()) {
    Matrix matrix(input.get().getType());
    int64_t length = alongColumns ? matrix.columns : getMaxElements(matrix.rows);
    if (position < length)
      return getOperand(input, offset);
    position -= length;
  }
  llvm_unreachable("the offset lies outside the result");
}

Tile TileLowering::lower(DequantizeOp op, TileOffset offset) {
  Tile codes = getOperand(op.getInputMutable(), offset);
  QuantizedType type = op.getInput().getType();
  if (type.isPerTensor())
    return codes * loadScalar(op.getInput(), kScalesPart);
  Tile scale = loadBlockScales(op.getInput(), offset);
  if (type.isFp4() && !op.getBlocksOnly())
    scale = decodeFp4Scale(scale, loadScalar(op.getInput(), kAmaxPart));
  return codes * scale;
}

/// te-form-kernels has replaced `rows` by its inverse, and made the weights dense.
Tile TileLowering::lower(PermuteOp op, TileOffset offset) {
  auto gather = [&](Tile loaded, ArrayRef<Dim> rows, int64_t copies) {
    auto load = loaded.getValue().getDefiningOp<LoadOp>();
    AffineMap count = dims.getMap(dims.getElements(rows));
    load.getSourcesMutable().assign(call.read(op.getRows()));
    load.setGatherAttr(
        GatherAttr::get(op.getContext(), AffineMapAttr::get(count), copies, offset.row));
    return loaded;
  };
  Type choices = op.getRows().getType();
  Tile x = gather(load(op.getInput(), offset.column, Placement(op.getInput()).rowStride, 1),
                  getRowShape(choices), getColumns(choices));
  return op.getWeights() ? x * gather(load(op.getWeights(), 0, 1, 0), getShape(choices), 1) : x;
}

Tile TileLowering::lower(AddOp op, TileOffset offset) {
  Tile lhs = getOperand(op.getLhsMutable(), offset);
  if (isMatrixOperand(op.getRhsMutable()))
    return lhs + getOperand(op.getRhsMutable(), offset);
  return lhs + load(op.getRhs(), offset.column, 0, 1);
}

Tile TileLowering::lower(DropoutOp op, TileOffset offset) {
  Tile x = getOperand(op.getInputMutable(), offset);
  Tile bits(RandomOp::create(builder, op.getLoc(), call.read(op.getSeed()), op.getStream(),
                             offset.row, offset.column));
  return drop(op.getRate().convertToFloat(), x, bits);
}

Tile TileLowering::lower(RopeOp op, TileOffset offset) {
  Tile x = getOperand(op.getInputMutable(), offset);
  return rotate(op, x, load(op.getPositions(), offset.row, 1, 0));
}

template <class Op>
static NormSettings getNormSettings(Op op) {
  return {op.getKind(), getColumns(op.getGamma().getType()), op.getEpsilon().convertToFloat()};
}

RowStatistics TileLowering::getStatistics(NormOp op, TileOffset offset) {
  Value stored = scope.getStatistics(op);
  if (!stored)
    return measureRows(getNormSettings(op), getOperand(op.getInputMutable(), offset));
  int64_t count = getColumns(stored.getType());
  Tile inverseDeviation = load(stored, offset.row * count, count, 0);
  return {inverseDeviation, count == 1 ? Tile() : load(stored, offset.row * count + 1, count, 0)};
}

Tile TileLowering::lower(NormOp op, TileOffset offset) {
  Tile x = getOperand(op.getInputMutable(), offset);
  Tile normalized = normalize(x, getStatistics(op, offset));
  std::optional<int64_t> column =
      scope.getStatistics(op) ? std::optional(offset.column) : std::nullopt;
  Tile gamma = loadAffine(op.getGamma(), op.getZeroCentered(), column);
  if (!op.getBeta())
    return gamma * normalized;
  return fma(gamma, normalized, loadAffine(op.getBeta(), /*zeroCentered=*/false, column));
}

NormGradients TileLowering::getNormGradients(NormGradOp op, TileOffset offset) {
  Tile grad = getOperand(op.getGradMutable(), offset);
  Tile x = getOperand(op.getInputMutable(), offset);
  return differentiateNorm(getNormSettings(op), grad, x,
                           loadAffine(op.getGamma(), op.getZeroCentered()));
}

Tile TileLowering::lower(NormGradOp op, TileOffset offset) {
  return getNormGradients(op, offset).input;
}

Tile TileLowering::lower(ActivationOp op, TileOffset offset) {
  SmallVector<float> parameters = getActivationParameters(op.getKind(), op.getParameters());
  Tile first = activate(op.getKind(), parameters, getOperand(op.getInputMutable(), offset)).value;
  if (!isGated(op.getKind()))
    return first;
  offset.column += getColumns(op.getType());
  return first * gate(op.getKind(), parameters, getOperand(op.getInputMutable(), offset)).value;
}

Tile TileLowering::lower(ActivationGradOp op, TileOffset offset) {
  SmallVector<float> parameters = getActivationParameters(op.getKind(), op.getParameters());
  int64_t half = getColumns(op.getGrad().getType());
  bool inSecondHalf = offset.column >= half;
  offset.column %= half;
  Tile grad = getOperand(op.getGradMutable(), offset);
  ValueAndDerivative first =
      activate(op.getKind(), parameters, getOperand(op.getInputMutable(), offset));
  if (!isGated(op.getKind()))
    return first.derivative * grad;
  offset.column += half;
  ValueAndDerivative second =
      gate(op.getKind(), parameters, getOperand(op.getInputMutable(), offset));
  if (!inSecondHalf)
    return first.derivative * grad * second.value;
  Tile product = grad * first.value;
  return second.derivative.getValue() ? product * second.derivative : product;
}
