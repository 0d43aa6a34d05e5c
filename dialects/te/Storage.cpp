#include "dialects/te/Storage.h"

#include "dialects/te/Ops.h"

using namespace mlir;
using namespace mlir::te;

int64_t te::getElementBytes(Type elementType) { return getPackedBytes(elementType, 1); }

int64_t te::getPackedBytes(Type elementType, int64_t count) {
  int64_t bits = elementType.isInteger(1) ? 8 : elementType.getIntOrFloatBitWidth();
  return bits < 8 ? llvm::divideCeilSigned(count * bits, 8) : count * (bits / 8);
}

int64_t te::getRowPadding(QuantizedType type) { return kQuantizedPadding * (type.isFp4() ? 2 : 1); }

static int64_t getValue(AffineExpr constant) {
  return cast<AffineConstantExpr>(constant).getValue();
}

static AffineExpr roundUp(AffineExpr size, int64_t multiple) {
  return size.ceilDiv(multiple) * multiple;
}

static ScaleLayout arrangeScales(QuantizedType type, AffineExpr rows) {
  // In terms of the stored matrix: `lines` of codes, with `blocks` along each.
  bool columnwise = type.isColumnwise(), isF32 = type.getScaleType().isF32();
  AffineExpr one = getAffineConstantExpr(1, type.getContext()), columns = one * getColumns(type);
  int64_t length = type.getBlockLength(), across = isF32 && type.hasSquareBlocks() ? length : 1;
  AffineExpr lines = (columnwise ? columns : rows).ceilDiv(across);
  AffineExpr blocks = (columnwise ? rows : columns).ceilDiv(length);
  AffineExpr tiles = (columnwise ? rows : columns).ceilDiv(length * kSwizzleBlocks);

  bool linesAreAdjacent = isF32 ? across == 1 : columnwise && !type.isFp4();
  if (!isF32) {
    lines = roundUp(lines, kSwizzleLines);
    blocks = tiles * kSwizzleBlocks;
  } else if (linesAreAdjacent) {
    lines = roundUp(lines, 4);
  } else {
    blocks = roundUp(blocks, 4);
  }

  ScaleLayout layout{.rows = across,
                     .columns = length,
                     .swizzled = type.getSwizzled(),
                     .columnwise = columnwise,
                     .perGroup = columnwise && type.getSwizzled() && type.isGrouped(),
                     .rowStride = linesAreAdjacent ? one : blocks,
                     .columnStride = linesAreAdjacent ? lines : one,
                     .tiles = tiles,
                     .size = lines * blocks};
  if (columnwise) {
    std::swap(layout.rows, layout.columns);
    std::swap(layout.rowStride, layout.columnStride);
  }
  return layout;
}

ScaleLayout te::getScaleLayout(QuantizedType type, const ProgramDims &dims) {
  return arrangeScales(type, dims.getElements(getStoredRowShape(type)));
}

ScaleLayout te::getScaleLayout(QuantizedType type, int64_t liveRows) {
  int64_t rows = type.isGrouped() ? getPaddedRows(type) : liveRows;
  return arrangeScales(type, getAffineConstantExpr(rows, type.getContext()));
}

int64_t ScaleLayout::locate(int64_t row, int64_t column) const {
  int64_t line = row / rows, block = column / columns;
  if (!swizzled)
    return line * getValue(rowStride) + block * getValue(columnStride);
  if (columnwise)
    std::swap(line, block);
  int64_t tile = line / kSwizzleLines * getValue(tiles) + block / kSwizzleBlocks;
  // Inside a tile, lines that are 32 apart lie side by side.
  int64_t place = line % 32 * (kSwizzleLines / 32) + line % kSwizzleLines / 32;
  return (tile * kSwizzleLines + place) * kSwizzleBlocks + block % kSwizzleBlocks;
}

SmallVector<Storage, 2> te::getStorage(Type type) {
  auto getVector = [](Type element, int64_t length) {
    return Storage{element, {{length}}, length, getPackedBytes(element, length)};
  };
  Type element = getElementType(type);
  Shape shape = getShape(type);
  auto quantized = dyn_cast<QuantizedType>(type);
  if (!quantized)
    return {{element, shape, getColumns(type), getPackedBytes(element, getMaxElements(shape))}};

  shape = getStoredRowShape(type);
  int64_t rows = getMaxElements(shape), lines = rows, length = getColumns(type);
  shape.push_back({length});
  if (quantized.isTransposed()) {
    std::rotate(shape.begin(), shape.end() - 1, shape.end());
    std::swap(lines, length);
  }
  lines = int64_t(llvm::alignTo(lines, kQuantizedPadding));
  auto pitch = int64_t(llvm::alignTo(length, getRowPadding(quantized)));
  int64_t wholes = std::max<int64_t>(quantized.getGroups(), 1);
  int64_t scales =
      quantized.isPerTensor() ? wholes : getValue(getScaleLayout(quantized, rows).size);
  SmallVector<Storage, 2> parts = {{element, shape, pitch, getPackedBytes(element, lines * pitch)},
                                   getVector(quantized.getScaleType(), scales)};
  if (quantized.isFp4())
    parts.push_back(getVector(Float32Type::get(type.getContext()), wholes));
  return parts;
}

bool te::isView(Operation *op) { return op->hasTrait<ViewLike>(); }

View te::resolveView(Value value) {
  if (auto reshape = value.getDefiningOp<ReshapeOp>()) {
    View view = resolveView(reshape.getInput());
    view.pitch = getColumns(value.getType());
    return view;
  }
  auto slice = value.getDefiningOp<SliceOp>();
  if (!slice)
    return {value, 0, getStorage(value.getType()).front().pitch};

  View view = resolveView(slice.getInput());
  Shape shape = getShape(value.getType());
  bool alongColumns = slice.getAxis() + 1 == shape.size();
  int64_t rowsPerIndex =
      alongColumns ? 1 : getMaxElements(ArrayRef(shape).drop_front().drop_back());
  auto quantized = dyn_cast<QuantizedType>(value.getType());
  bool alongStoredRows = alongColumns != (quantized && quantized.isColumnwise());
  view.offset += slice.getOffset() * rowsPerIndex * (alongStoredRows ? 1 : view.pitch);
  return view;
}
