// Products and sums over groups of rows.

#include "Frame.h"
#include "te/Interpreter/Matrix.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;

namespace {
struct Group {
  int64_t first, rows;
};
using Groups = std::vector<Group>;
} // namespace

/// How `op` cuts the live rows of `matrix`.
template <class Op>
static llvm::Expected<Groups> getGroups(Op op, Value matrix, const Frame &frame) {
  int64_t live = frame.get(matrix).getRows();
  std::vector<int64_t> sizes = frame.get(op.getGroupSizes()).toIntegers(), offsets;
  if (op.getGroupOffsets())
    offsets = frame.get(op.getGroupOffsets()).toIntegers();
  Groups groups;
  int64_t end = 0;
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
    groups.push_back({first, size});
  }
  return groups;
}

/// Multiplies each group of `input` by its matrix of `weights`, [N, K] if `transposed`.
template <class Op>
static llvm::Error multiplyRows(Op op, Value input, Value weights, bool transposed, Frame &frame) {
  llvm::Expected<Groups> groups = getGroups(op, input, frame);
  if (!groups)
    return groups.takeError();
  int64_t depth = getColumns(input.getType()), width = getColumns(op.getType());
  Floats values = frame.getFloats(input);
  Floats bias = op.getBias() ? frame.getFloats(op.getBias()) : Floats(groups->size() * width);
  Floats sums(getElementCount(frame.getShape(op)));
  for (auto [index, group] : llvm::enumerate(*groups)) {
    if (group.rows == 0)
      continue;
    Floats matrix = frame.get(weights).slice(0, int64_t(index), 1).toFloats();
    float *result = &sums[group.first * width];
    addProductInParallel({group.rows, width, depth}, {&values[group.first * depth], depth},
                         {matrix.data(), transposed ? depth : width, !transposed}, result, width);
    for (int64_t row = 0; row < group.rows; ++row)
      for (int64_t column = 0; column < width; ++column)
        result[row * width + column] += bias[index * width + column];
  }
  frame.setFloats(op, sums);
  return llvm::Error::success();
}

llvm::Error interpreter::evaluate(GroupedDenseOp op, Frame &frame) {
  return multiplyRows(op, op.getInput(), op.getKernel(), op.getTransposed(), frame);
}

llvm::Error interpreter::evaluate(GroupedGemmOp op, Frame &frame) {
  if (op.getRole() != GemmRole::Wgrad)
    return multiplyRows(op, op.getLhs(), op.getRhs(), op.getRhsDirection() == Direction::Rowwise,
                        frame);
  llvm::Expected<Groups> groups = getGroups(op, op.getLhs(), frame);
  if (!groups)
    return groups.takeError();
  int64_t height = getColumns(op.getLhs().getType()), width = getColumns(op.getRhs().getType());
  Floats lhs = frame.getFloats(op.getLhs()), rhs = frame.getFloats(op.getRhs());
  Floats sums(groups->size() * height * width);
  for (auto [index, group] : llvm::enumerate(*groups))
    if (group.rows > 0)
      addProductInParallel({height, width, group.rows}, {&lhs[group.first * height], height, true},
                           {&rhs[group.first * width], width, true}, &sums[index * height * width],
                           width);
  frame.setFloats(op, sums);
  return llvm::Error::success();
}

llvm::Error interpreter::evaluate(GroupedColumnSumOp op, Frame &frame) {
  llvm::Expected<Groups> groups = getGroups(op, op.getInput(), frame);
  if (!groups)
    return groups.takeError();
  int64_t width = getColumns(op.getType());
  Floats values = frame.getFloats(op.getInput());
  std::vector<double> sums(groups->size() * width);
  for (auto [index, group] : llvm::enumerate(*groups))
    for (int64_t row = group.first; row < group.first + group.rows; ++row)
      for (int64_t column = 0; column < width; ++column)
        sums[index * width + column] += values[row * width + column];
  frame.setFloats(op, Floats(sums.begin(), sums.end()));
  return llvm::Error::success();
}
