#include "dialects/te/Storage.h"

#include "dialects/te/Ops.h"

using namespace mlir;
using namespace mlir::te;

int64_t te::getElementBytes(Type elementType) { return elementType.getIntOrFloatBitWidth() / 8; }

SmallVector<Storage, 2> te::getStorage(Type type) {
  Type element = getElementType(type);
  Shape shape = getShape(type);
  auto quantized = dyn_cast<QuantizedType>(type);
  if (!quantized)
    return {{element, shape, getColumns(type), getMaxElements(shape) * getElementBytes(element)}};

  assert(quantized.isPerTensor() && "no op accepts block scales");
  int64_t rows = llvm::alignTo(getMaxElements(getRowShape(type)), kQuantizedPadding);
  int64_t columns = llvm::alignTo(getColumns(type), kQuantizedPadding);
  if (quantized.isColumnwise())
    std::rotate(shape.begin(), shape.end() - 1, shape.end());
  Type scale = quantized.getScaleType();
  return {{element, shape, quantized.isColumnwise() ? rows : columns,
           rows * columns * getElementBytes(element)},
          {scale, {{1}}, 1, getElementBytes(scale)}};
}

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
