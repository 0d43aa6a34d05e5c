#include "TileLowering.h"

#include "MapLowering.h"
#include "dialects/te/Scalar.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

static std::array<int64_t, 4> getKey(TileOffset offset) {
  return {offset.row, offset.column, offset.stretch, offset.period};
}

Tile TileLowering::getUnrounded(OpResult result, TileOffset offset) {
  if (Tile tile = known[getKey(offset)].lookup(result); tile.getValue())
    return tile;
  Tile tile =
      TypeSwitch<Operation *, Tile>(result.getOwner())
          .Case([&](MapOp) { return lowerMap(result, offset); })
          .Case<ConstantOp, IotaOp, RandomBitsOp, ReduceOp, RotateHalfOp, GatherRowsOp, PermuteOp,
                ConcatOp, DequantizeOp, ReadScaleOp, ComputeScaleOp, GlobalScaleOp>(
              [&](auto typed) { return lower(typed, offset); });
  known[getKey(offset)].try_emplace(result, tile);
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
  if (!isFused(operand))
    return loadMatrix(value, offset);
  Origin origin(value);
  offset.column += origin.column * offset.stretch;
  Tile tile = getUnrounded(cast<OpResult>(origin.source), offset);
  Type format = getElementType(value.getType());
  return isExactIn(format, tile) ? tile : roundTo(format, tile);
}

/// It has a period only if the tile program reaches the end of one.
ColumnMapAttr TileLowering::getColumnMap(TileOffset offset) {
  int64_t length = offset.stretch * offset.period;
  int64_t first = length ? offset.column % length : offset.column;
  bool wraps = length && first + getOwnColumns() > length;
  return ColumnMapAttr::get(builder.getContext(), first, offset.stretch, wraps ? offset.period : 0);
}

int64_t TileLowering::getOwnColumns() {
  return int64_t(cast<TileProgramOp>(builder.getBlock()->getParentOp()).getColumns());
}

Tile TileLowering::loadMatrix(Value value, TileOffset offset) {
  if (getShape(value.getType()).empty())
    return load(value, 0, 0, 0);
  Placement placement(value);
  bool isVector = offset.period && getShape(value.getType()).size() == 1;
  int64_t rowStride = isVector ? 0 : placement.rowStride, start = offset.row * rowStride;
  ColumnMapAttr map = getColumnMap(offset);
  int64_t first = map.getFirst() / offset.stretch;
  if (offset.stretch > 1 && first == (map.getFirst() + getOwnColumns() - 1) / offset.stretch)
    return load(value, start + first, rowStride, 0);
  if (offset.stretch > 1 || map.getPeriod() != 0)
    return load(value, start, rowStride, 1, map);
  return load(value, start + first * placement.columnStride, rowStride, placement.columnStride);
}

Tile TileLowering::load(Value value, int64_t offset, int64_t rowStride, int64_t columnStride,
                        ColumnMapAttr columns) {
  Placement placement(value);
  auto load = LoadOp::create(builder, value.getLoc(), call.read(placement.source),
                             placement.offset + offset, rowStride, columnStride, columns);
  load.setGrouped(hasPaddedRows(value));
  return Tile(load);
}

Tile TileLowering::loadUniform(Value buffer, int64_t offset, int64_t groupStride) {
  auto load = LoadOp::create(builder, buffer.getLoc(), buffer, offset, 0, 0);
  load.setGroupStride(groupStride);
  return Tile(load);
}

Tile TileLowering::getScale(OpOperand &operand) {
  if (isFused(operand))
    return getOperand(operand);
  View view = resolveView(operand.get());
  return loadUniform(call.read(view.source), view.offset, countGroups(operand.get()) ? 1 : 0);
}

Tile TileLowering::loadScalar(Value quantized, QuantizedPart part) {
  return loadUniform(call.read(resolveView(quantized).source, part), 0,
                     hasPaddedRows(quantized) ? 1 : 0);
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

Tile TileLowering::lowerMap(OpResult result, TileOffset offset) {
  int64_t columns = Matrix(result.getType()).columns;
  return lowerMapResult(builder, result, known[getKey(offset)], [&](OpOperand &operand) {
    Mapping mapping = getMapping(operand);
    int64_t own = Matrix(operand.get().getType()).columns;
    if (mapping == Mapping::Scalar)
      return getOperand(operand);
    if (mapping == Mapping::PerColumn)
      return getOperand(operand, {0, offset.column, offset.stretch, /*period=*/own});
    return getOperand(operand, {offset.row, offset.column, offset.stretch * (columns / own)});
  });
}

Tile TileLowering::lower(ConstantOp op, TileOffset offset) {
  auto list = dyn_cast<DenseF32ArrayAttr>(op.getValue());
  if (!list)
    return createSplat(builder, op.getLoc(), getElementType(op.getType()),
                       getConstantBits(op.getValue()));
  offset.period = list.getSize();
  auto map = ColumnMapAttr::get(op.getContext(), getColumnMap(offset).getFirst(), offset.stretch,
                                offset.period);
  return Tile(TableOp::create(builder, op.getLoc(), list, map));
}

Tile TileLowering::lower(IotaOp op, TileOffset offset) {
  Shape rows = Matrix(op.getType()).rows;
  if (op.getAxis() == rows.size())
    return Tile(ColumnIndexOp::create(builder, op.getLoc(), getColumnMap(offset)));
  AffineExpr inner = dims.getElements(ArrayRef(rows).drop_front(op.getAxis() + 1));
  return Tile(RowIndexOp::create(builder, op.getLoc(), offset.row,
                                 dims.getMap({inner, dims.getElements(rows[op.getAxis()])})));
}

Tile TileLowering::lower(RandomBitsOp op, TileOffset offset) {
  return Tile(RandomOp::create(builder, op.getLoc(), call.read(op.getSeed()), op.getStream(),
                               offset.row, offset.column));
}

Tile TileLowering::lower(ReduceOp op, TileOffset offset) {
  Tile input = getOperand(op.getInputMutable(), {offset.row, offset.column});
  return Tile(
      RowReduceOp::create(builder, op.getLoc(), op.getKind(), input.getValue()).getResult(0));
}

Tile TileLowering::lower(RotateHalfOp op, TileOffset offset) {
  Tile input = getOperand(op.getInputMutable(), offset);
  return Tile(TileRotateHalfOp::create(builder, op.getLoc(), input.getValue(), op.getDistance(),
                                       op.getRotaryDim()));
}

Tile TileLowering::lower(ConcatOp op, TileOffset offset) {
  if (isRepetition(op)) {
    offset.period = getColumns(op.getInputs().front().getType());
    return loadMatrix(op.getInputs().front(), offset);
  }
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

Tile TileLowering::gather(Tile loaded, Value sources, ArrayRef<Dim> rows, int64_t copies,
                          int64_t first) {
  auto load = loaded.getValue().getDefiningOp<LoadOp>();
  AffineMap count = dims.getMap(dims.getElements(rows));
  load.getSourcesMutable().assign(call.read(resolveView(sources).source));
  load.setGatherAttr(
      GatherAttr::get(builder.getContext(), AffineMapAttr::get(count), copies, first));
  return loaded;
}

Tile TileLowering::lower(GatherRowsOp op, TileOffset offset) {
  Value table = op.getTable();
  return gather(load(table, offset.column, Placement(table).rowStride, 1), op.getIndices(),
                getRowShape(table.getType()), /*copies=*/1, offset.row);
}

/// te-form-kernels has replaced `rows` by its inverse, and made the weights dense.
Tile TileLowering::lower(PermuteOp op, TileOffset offset) {
  Type choices = op.getRows().getType();
  Tile x = gather(load(op.getInput(), offset.column, Placement(op.getInput()).rowStride, 1),
                  op.getRows(), getRowShape(choices), getColumns(choices), offset.row);
  if (!op.getWeights())
    return x;
  return x * gather(load(op.getWeights(), 0, 1, 0), op.getRows(), getShape(choices), 1, offset.row);
}
