// The table of groups, and products and sums over groups of rows.

#include "Casts.h"
#include "te/Interpreter/Matrix.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;

/// How the sizes and offsets of `op` cut `live` rows.
template <class Op>
static llvm::Expected<Groups> checkGroups(Op op, int64_t live, const Frame &frame) {
  std::vector<int64_t> sizes = frame.get(op.getGroupSizes()).toIntegers(), offsets;
  if (op.getGroupOffsets())
    offsets = frame.get(op.getGroupOffsets()).toIntegers();
  Groups groups;
  int64_t end = 0, padded = 0;
  for (auto [index, size] : llvm::enumerate(sizes)) {
    int64_t first = offsets.empty() ? end : offsets[index];
    if (size < 0)
      return refuse(op, "group {0} has {1} rows, but a size cannot be negative", index, size);
    if (first < end)
      return refuse(op, "group {0} starts at row {1}, but cannot start before row {2}", index,
                    first, end);
    end = first + size;
    if (end > live)
      return refuse(op, "group {0} ends at row {1}, but there are only {2} rows", index, end, live);
    groups.push_back({int64_t(index), first, size, padded});
    padded += int64_t(llvm::alignTo(size, kGroupTileRows));
  }
  return groups;
}

llvm::Error interpreter::evaluate(GroupTableOp op, Frame &frame) {
  GroupsType type = op.getGroups().getType();
  int64_t live = getElementCount(frame.getLive(getShape(type.getRows())));
  llvm::Expected<Groups> groups = checkGroups(op, live, frame);
  if (!groups)
    return groups.takeError();

  std::vector<int64_t> entries, tiles, gaps;
  auto addTiles = [](std::vector<int64_t> &list, int64_t group, int64_t first, int64_t end) {
    for (int64_t row = first; row < end; row += kGroupTileRows)
      list.insert(list.end(),
                  {group, row, std::min(kGroupTileRows, end - row), group < 0 ? 0 : row - first});
  };
  int64_t end = 0, grouped = 0;
  for (const Group &group : *groups) {
    addTiles(gaps, -1, end, group.first);
    end = group.first + group.rows;
    addTiles(tiles, group.index, group.first, end);
    grouped += group.rows;
    entries.insert(entries.end(), {group.first, group.rows, group.firstPadded / kGroupTileRows,
                                   llvm::divideCeilSigned(group.rows, kGroupTileRows)});
  }
  addTiles(gaps, -1, end, live);
  int64_t groupTiles = std::ssize(tiles) / kGroupTableColumns;
  llvm::append_range(tiles, gaps);
  entries.insert(entries.begin(), {groupTiles, std::ssize(tiles) / kGroupTableColumns, grouped, 0});
  while (std::ssize(tiles) < type.getMaxTiles() * kGroupTableColumns)
    tiles.insert(tiles.end(), {-1, 0, 0, 0});
  llvm::append_range(entries, tiles);

  frame.setIntegers(op.getGroups(), entries);
  if (op.getErrors())
    frame.set(op.getNewErrors(), frame.get(op.getErrors()));
  return llvm::Error::success();
}

llvm::Error interpreter::checkIndices(Operation *op, ArrayRef<int64_t> indices, int64_t limit) {
  for (auto [position, index] : llvm::enumerate(indices))
    if (index < 0 || index >= limit)
      return refuse(op, "element {0} is {1}, but must be from 0 to {2}", position, index,
                    limit - 1);
  return llvm::Error::success();
}

llvm::Error interpreter::evaluate(CheckIndicesOp op, Frame &frame) {
  std::vector<int64_t> indices = frame.get(op.getIndices()).toIntegers();
  frame.set(op, frame.get(op.getErrors()));
  if (op.getAscending()) {
    indices.insert(indices.begin(), 0);
    auto fall = std::ranges::adjacent_find(indices, std::greater());
    return fall == indices.end() ? llvm::Error::success()
                                 : refuse(op, "offsets fall from {0} to {1}", fall[0], fall[1]);
  }
  int64_t limit = op.getLimit() ? op.getLimitAttr().getInt() : std::ssize(indices);
  if (llvm::Error error = checkIndices(op, indices, limit))
    return error;
  if (!op.getLimit()) {
    llvm::sort(indices);
    if (auto twice = std::ranges::adjacent_find(indices); twice != indices.end())
      return refuse(op, "indices holds {0} twice, but must name each row once", *twice);
  }
  return llvm::Error::success();
}

namespace {
/// One group of an operand, and the factor that is left to the product.
struct Factor {
  Floats values;
  float whole = 1;
};

struct GroupedProduct {
  Value lhs, rhs, bias, alpha, result;
  bool isWgrad, rhsColumnwise;
};
} // namespace

static Factor getFactor(const Frame &frame, Value operand, const Group &group) {
  auto type = dyn_cast<QuantizedType>(operand.getType());
  if (!type)
    return {getRows(frame.get(operand), group).toFloats()};
  Quantized part = getQuantized(frame, operand, group);
  return {type.isPerTensor() ? part.codes.toFloats() : decode(part, type, /*blocksOnly=*/true),
          part.whole};
}

static void multiply(const GroupedProduct &op, const Groups &groups, Frame &frame) {
  int64_t lhsColumns = getColumns(op.lhs.getType()), rhsColumns = getColumns(op.rhs.getType());
  int64_t width = getColumns(op.result.getType());
  Groups ofRhs = op.isWgrad ? groups : getGroups(frame, nullptr, op.rhs, std::ssize(groups));
  Floats bias = op.bias ? frame.getFloats(op.bias) : Floats(groups.size() * width);
  Floats alphas = op.alpha ? frame.getFloats(op.alpha) : Floats(groups.size(), 1);
  bool isFp4 = isa<Float4E2M1FNType>(getElementType(op.lhs.getType()));
  Floats sums(getElementCount(frame.getShape(op.result)));
  for (const Group &group : groups) {
    if (group.rows == 0)
      continue;
    Factor lhs = getFactor(frame, op.lhs, group),
           rhs = getFactor(frame, op.rhs, ofRhs[group.index]);
    ProductSize size = op.isWgrad ? ProductSize{lhsColumns, width, group.rows}
                                  : ProductSize{group.rows, width, lhsColumns};
    float *result = &sums[(op.isWgrad ? group.index * lhsColumns : group.first) * width];
    addProductInParallel(size, {lhs.values.data(), lhsColumns, op.isWgrad},
                         {rhs.values.data(), rhsColumns, op.rhsColumnwise}, result, width);
    float alpha = isFp4 ? getGlobalScale(lhs.whole, rhs.whole)
                        : alphas[group.index] * (lhs.whole * rhs.whole);
    for (int64_t row = 0; row < size.m; ++row, result += width)
      for (int64_t column = 0; column < width; ++column)
        result[column] = result[column] * alpha + bias[group.index * width + column];
  }
  frame.setFloats(op.result, sums);
}

llvm::Error interpreter::evaluate(GroupedDenseOp op, Frame &frame) {
  llvm::Expected<Groups> groups = checkGroups(op, frame.get(op.getInput()).getRows(), frame);
  if (!groups)
    return groups.takeError();
  multiply({op.getInput(), op.getKernel(), op.getBias(), /*alpha=*/Value(), op, /*isWgrad=*/false,
            !op.getTransposed()},
           *groups, frame);
  return llvm::Error::success();
}

template <class Op>
static void multiply(Op op, Value alpha, Frame &frame) {
  multiply({op.getLhs(), op.getRhs(), op.getBias(), alpha, op, op.getRole() == GemmRole::Wgrad,
            op.getRhsDirection() == Direction::Columnwise},
           getGroups(frame, op.getGroups(), op.getLhs(), 0), frame);
}

void interpreter::evaluate(GroupedGemmOp op, Frame &frame) { multiply(op, op.getAlpha(), frame); }

void interpreter::evaluate(ScaledGroupedGemmOp op, Frame &frame) { multiply(op, Value(), frame); }

void interpreter::evaluate(GroupedColumnSumOp op, Frame &frame) {
  Groups groups = getGroups(frame, op.getGroups(), op.getInput());
  int64_t width = getColumns(op.getType());
  Floats values = frame.getFloats(op.getInput());
  std::vector<double> sums(groups.size() * width);
  for (const Group &group : groups)
    for (int64_t row = group.first; row < group.first + group.rows; ++row)
      for (int64_t column = 0; column < width; ++column)
        sums[group.index * width + column] += values[row * width + column];
  frame.setFloats(op, Floats(sums.begin(), sums.end()));
}
