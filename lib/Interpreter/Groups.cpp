#include "Groups.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using llvm::divideCeilSigned;

static int64_t padRows(int64_t rows) { return int64_t(llvm::alignTo(rows, kGroupTileRows)); }

Groups interpreter::getGroups(const Frame &frame, Value table, Value matrix, int64_t stacked) {
  Groups groups;
  if (table) {
    std::vector<int64_t> entries = frame.get(table).toIntegers();
    for (int64_t index : llvm::seq(cast<GroupsType>(table.getType()).getCount())) {
      const int64_t *entry = &entries[(1 + index) * kGroupTableColumns];
      groups.push_back({index, entry[0], entry[1], entry[2] * kGroupTileRows});
    }
    return groups;
  }
  int64_t count = std::max<int64_t>(stacked, 1);
  int64_t rows = getElementCount(frame.getLive(getRowShape(matrix.getType()))) / count;
  for (int64_t index : llvm::seq(count))
    groups.push_back({index, index * rows, rows, index * padRows(rows)});
  return groups;
}

Groups interpreter::getGroups(const Frame &frame, Value table,
                              TypedValue<QuantizedType> quantized) {
  return getGroups(frame, table, quantized, quantized.getType().getGroups());
}

static Tensor sliceRows(const Tensor &tensor, int64_t first, int64_t rows) {
  Tensor matrix = tensor.reshape({tensor.getRows(), tensor.getColumns()});
  return rows == matrix.getRows() ? matrix : matrix.slice(0, first, rows);
}

Tensor interpreter::getRows(const Tensor &tensor, const Group &group) {
  return sliceRows(tensor, group.first, group.rows);
}

/// A tensor of zero bytes, into which each part is copied from the element that `getStart` gives.
static Tensor join(DataType type, ArrayRef<int64_t> shape, const Groups &groups,
                   function_ref<Tensor(const Group &)> getPart,
                   function_ref<int64_t(const Group &)> getStart) {
  if (Tensor first = getPart(groups.front()); first.getElements() == getElementCount(shape))
    return first.reshape(shape);
  int64_t width = getByteWidth(type);
  Bytes bytes(getElementCount(shape) * width);
  for (const Group &group : groups) {
    Tensor part = getPart(group);
    llvm::copy(part.getBytes(), bytes.begin() + getStart(group) * width);
  }
  return {type, shape, std::move(bytes)};
}

Tensor interpreter::joinRows(ArrayRef<int64_t> shape, const Groups &groups,
                             ArrayRef<Tensor> parts) {
  return join(
      parts.front().getType(), shape, groups,
      [&](const Group &group) { return parts[group.index]; },
      [&](const Group &group) { return group.first * shape.back(); });
}

/// Calls `copy` with the index of each scale of `group`: in its own matrix of scales, and among
/// those of a value that are swizzled group by group.
static void forEachSwizzled(QuantizedType type, const Group &group,
                            function_ref<void(int64_t, int64_t)> copy) {
  ScaleLayout own = getScaleLayout(getUngrouped(type), group.rows);
  int64_t start = getScaleLayout(type.withSwizzled(false), 0).locate(group.firstPadded, 0);
  int64_t columns = getColumns(type);
  for (int64_t block : llvm::seq(divideCeilSigned(group.rows, own.rows)))
    for (int64_t column : llvm::seq(columns))
      copy(block * columns + column, start + own.locate(block * own.rows, column));
}

Quantized interpreter::getQuantized(const Frame &frame, Value value, const Group &group) {
  auto type = cast<QuantizedType>(value.getType());
  Scales scales = frame.getScales(value);
  int64_t first = type.isGrouped() ? group.firstPadded : group.first;
  Quantized part{sliceRows(frame.get(value), first, group.rows),
                 scales.whole[scales.whole.size() > 1 ? group.index : 0], std::nullopt};
  if (!scales.blocks)
    return part;

  ScaleLayout layout = getScaleLayout(type, 0);
  int64_t lines = divideCeilSigned(group.rows, layout.rows);
  if (!layout.perGroup) {
    part.blocks = sliceRows(*scales.blocks, first / layout.rows, lines);
    return part;
  }
  Bytes own(lines * getColumns(type));
  ArrayRef<std::byte> all = scales.blocks->getBytes();
  forEachSwizzled(type, group, [&](int64_t target, int64_t source) { own[target] = all[source]; });
  part.blocks = Tensor(scales.blocks->getType(), {lines, getColumns(type)}, std::move(own));
  return part;
}

static Tensor joinBlocks(QuantizedType type, const Groups &groups, ArrayRef<Quantized> parts) {
  DataType format = getDataType(type.getScaleType());
  ScaleLayout layout = getScaleLayout(type, 0);
  if (!layout.perGroup) {
    int64_t entries = divideCeilSigned(getColumns(type), layout.columns);
    return join(
        format, {getPaddedRows(type) / layout.rows, entries}, groups,
        [&](const Group &group) { return *parts[group.index].blocks; },
        [&](const Group &group) { return group.firstPadded / layout.rows * entries; });
  }
  int64_t size = getStorage(type)[kScalesPart].bytes;
  Bytes all(size);
  for (const Group &group : groups) {
    ArrayRef<std::byte> own = parts[group.index].blocks->getBytes();
    forEachSwizzled(type, group,
                    [&](int64_t source, int64_t target) { all[target] = own[source]; });
  }
  return {format, {size}, std::move(all)};
}

void interpreter::setQuantized(Frame &frame, Value result, const Groups &groups,
                               ArrayRef<Quantized> parts) {
  auto type = cast<QuantizedType>(result.getType());
  Scales scales{.whole = {}, .blocks = parts.front().blocks};
  for (const Quantized &part : parts)
    scales.whole.push_back(part.whole);
  if (type.isGrouped() && !type.isPerTensor())
    scales.blocks = joinBlocks(type, groups, parts);
  frame.set(result,
            join(
                parts.front().codes.getType(), frame.getShape(result), groups,
                [&](const Group &group) { return parts[group.index].codes; },
                [&](const Group &group) { return group.firstPadded * getColumns(type); }),
            std::move(scales));
}
