#include "dialects/te/Groups.h"

#include "dialects/te/Storage.h"

using namespace mlir;
using namespace mlir::te;

static int64_t countTiles(ArrayRef<Dim> rows) {
  return llvm::divideCeilSigned(getMaxElements(rows), kGroupTileRows);
}

GroupsType GroupsType::forRowsOf(Type matrix, int64_t count) {
  Shape rows = getRowShape(matrix);
  if (rows.empty())
    rows.push_back({1});
  MLIRContext *context = matrix.getContext();
  return get(context, count, getTensorType(rows, IntegerType::get(context, 1)));
}

// Each group, and the gap before it, may end inside a tile.
int64_t GroupsType::getMaxTiles() const { return countTiles(getShape(getRows())) + 2 * getCount(); }

RankedTensorType GroupsType::getBufferType() const {
  return RankedTensorType::get({1 + getCount() + getMaxTiles(), kGroupTableColumns},
                               IntegerType::get(getContext(), 32));
}

int64_t te::getPaddedRows(GroupsType type) {
  return (countTiles(getShape(type.getRows())) + type.getCount()) * kGroupTileRows;
}

int64_t te::getPaddedRows(QuantizedType grouped) {
  if (grouped.isStacked())
    return grouped.getGroups() * countTiles(getShape(grouped)[1]) * kGroupTileRows;
  return (countTiles(getRowShape(grouped)) + grouped.getGroups()) * kGroupTileRows;
}

Shape te::getStoredRowShape(Type type) {
  auto quantized = dyn_cast<QuantizedType>(type);
  return quantized && quantized.isGrouped() ? Shape{{getPaddedRows(quantized)}} : getRowShape(type);
}

RankedTensorType te::getPerGroupType(MLIRContext *context, int64_t groups) {
  return getTensorType(groups == 0 ? Shape() : Shape{{groups}}, Float32Type::get(context));
}

RankedTensorType te::getSwizzledScalesType(QuantizedType input, GroupsType groups) {
  int64_t tiles =
      llvm::divideCeilSigned(getColumns(input), input.getBlockLength() * kSwizzleBlocks);
  return RankedTensorType::get({getPaddedRows(groups), tiles * kSwizzleBlocks},
                               input.getScaleType());
}
