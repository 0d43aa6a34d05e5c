// The primitives that have no body.

#include "Frame.h"
#include "te/Interpreter/Random.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;

void interpreter::evaluate(ReduceOp op, Frame &frame) {
  Floats values = frame.getFloats(op.getInput());
  bool isSum = op.getKind() == Reduction::Sum;
  // Double precision leaves a device's own rounding errors as the only difference.
  std::vector<double> results(getElementCount(frame.getShape(op)),
                              isSum ? 0 : -std::numeric_limits<double>::infinity());
  size_t neighbours = std::max<int64_t>(op.getSegmentColumns(), 1);
  for (auto [index, value] : llvm::enumerate(values)) {
    double &result = results[index / neighbours % results.size()];
    if (isSum)
      result += value;
    else if (std::isnan(value) || value > result || (value == result && !std::signbit(value)))
      result = value;
  }
  frame.setFloats(op, Floats(results.begin(), results.end()));
}

void interpreter::evaluate(IotaOp op, Frame &frame) {
  Extents shape = frame.getShape(op);
  int64_t inner = getElementCount(ArrayRef(shape).drop_front(op.getAxis() + 1));
  std::vector<int64_t> indices(getElementCount(shape));
  for (auto [position, index] : llvm::enumerate(indices))
    index = int64_t(position) / inner % shape[op.getAxis()];
  frame.setIntegers(op, indices);
}

void interpreter::evaluate(RandomBitsOp op, Frame &frame) {
  std::vector<int64_t> seed = frame.get(op.getSeed()).toIntegers();
  ElementBits bits(seed[0], seed[1], op.getStream());
  int64_t columns = getColumns(op.getType());
  Floats values(getElementCount(frame.getShape(op)));
  for (auto [position, value] : llvm::enumerate(values))
    value = float(bits.get(int64_t(position) / columns, int64_t(position) % columns));
  frame.setFloats(op, values);
}

void interpreter::evaluate(RotateHalfOp op, Frame &frame) {
  Floats values = frame.getFloats(op.getInput());
  size_t distance = op.getDistance();
  for (size_t index = 0; index < values.size(); ++index) {
    size_t column = index % op.getHeadDim();
    if (column < op.getRotaryDim() && column % (2 * distance) < distance)
      values[index] = -std::exchange(values[index + distance], values[index]);
  }
  frame.setFloats(op, values);
}

llvm::Error interpreter::evaluate(GatherRowsOp op, Frame &frame) {
  Tensor table = frame.get(op.getTable());
  std::vector<int64_t> indices = frame.get(op.getIndices()).toIntegers();
  if (llvm::Error error = checkIndices(op, indices, table.getRows()))
    return error;
  Floats values;
  for (int64_t index : indices)
    llvm::append_range(values, table.slice(0, index, 1).toFloats());
  frame.setFloats(op, values);
  return llvm::Error::success();
}

llvm::Error interpreter::evaluate(ScatterAddRowsOp op, Frame &frame) {
  std::vector<int64_t> indices = frame.get(op.getIndices()).toIntegers();
  if (llvm::Error error = checkIndices(op, indices, int64_t(op.getRows())))
    return error;
  int64_t columns = getColumns(op.getType());
  Floats updates = frame.getFloats(op.getUpdates()), table(op.getRows() * columns);
  for (auto [row, index] : llvm::enumerate(indices))
    for (int64_t column : llvm::seq(columns))
      table[index * columns + column] += updates[row * columns + column];
  frame.setFloats(op, table);
  return llvm::Error::success();
}

void interpreter::evaluate(StopGradientOp op, Frame &frame) {
  frame.set(op, frame.get(op.getInput()));
}
