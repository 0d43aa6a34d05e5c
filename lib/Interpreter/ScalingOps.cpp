#include "Frame.h"
#include "te/Interpreter/Scaling.h"

#include <bit>
#include <limits>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;

static float divideSaturating(float dividend, float divisor,
                              float cap = std::numeric_limits<float>::max()) {
  float quotient = dividend / divisor;
  return std::isinf(quotient) ? cap : quotient;
}

float interpreter::computeAmax(ArrayRef<float> values) {
  float amax = 0;
  // std::max keeps its first argument when the second is a NaN.
  for (float value : values)
    amax = std::max(amax, std::abs(value));
  return amax;
}

float interpreter::computeScale(float amax, float largest, float epsilon, bool powerOfTwo,
                                float cap) {
  amax = std::max(amax, epsilon);
  if (amax == 0 || !std::isfinite(amax))
    return 1;
  float scale = divideSaturating(largest, amax, cap);
  return powerOfTwo ? std::bit_cast<float>(std::bit_cast<uint32_t>(scale) & 0xFF800000) : scale;
}

void interpreter::updateSlot(AmaxAlgorithm algorithm, float limit, float &scale,
                             MutableArrayRef<float> history) {
  // An idle slot does not age.
  if (history.front() == 0)
    return;
  float amax = algorithm == AmaxAlgorithm::Max ? computeAmax(history) : history.front();
  std::rotate(history.begin(), history.begin() + 1, history.end());
  history.front() = 0;
  if (std::isfinite(amax) && amax > 0)
    scale = divideSaturating(limit, amax);
}

void interpreter::setCounts(Frame &frame, Value counts, ArrayRef<float> values,
                            ArrayRef<float> scaled, Value codes) {
  float largest = getLargestValue(getElementType(codes.getType()));
  std::array<int64_t, kNumCounts> totals{};
  for (auto [value, product, code] : llvm::zip_equal(values, scaled, frame.getFloats(codes))) {
    bool finite = std::isfinite(value);
    totals[size_t(Count::Clipped)] += finite && std::abs(product) > largest;
    totals[size_t(Count::Flushed)] += finite && value != 0 && code == 0;
    totals[size_t(Count::NonFinite)] += !finite;
  }
  frame.set(counts, Tensor::fromIntegers(DataType::I64, {kNumCounts}, totals));
}

void interpreter::evaluate(QuantizeOp op, Frame &frame) {
  float scale = frame.getScalar(op.getScale());
  Floats scaled = frame.getFloats(op.getInput());
  for (float &element : scaled)
    element *= scale;
  for (Value copy : op.getCopies())
    frame.setFloats(copy, scaled, {1 / scale});
  if (op.getCounts())
    setCounts(frame, op.getCounts(), frame.getFloats(op.getInput()), scaled, op.getCopies()[0]);
}

void interpreter::evaluate(AmaxOp op, Frame &frame) {
  frame.setFloats(op, computeAmax(op.getHadamard() ? transformHadamard(frame, op.getInput())
                                                   : frame.getFloats(op.getInput())));
}

void interpreter::evaluate(ComputeScaleOp op, Frame &frame) {
  frame.setFloats(op, computeScale(frame.getScalar(op.getAmax()), getLargestValue(op.getFormat()),
                                   op.getEpsilon().convertToFloat(), op.getPowerOfTwo()));
}

void interpreter::evaluate(ReadScaleOp op, Frame &frame) {
  frame.setFloats(op, frame.getFloats(op.getScales())[op.getSlot()]);
}

void interpreter::evaluate(RecordAmaxOp op, Frame &frame) {
  Tensor history = frame.get(op.getHistory());
  Floats values = history.toFloats();
  if (frame.isRecording()) {
    float &pending = values[op.getSlot() * history.getColumns()];
    pending = std::fmax(pending, frame.getScalar(op.getAmax()));
  }
  frame.setFloats(op, values);
}

void interpreter::evaluate(UpdateScaleOp op, Frame &frame) {
  Floats scales = frame.getFloats(op.getScales());
  Floats history = frame.getFloats(op.getHistory());
  int64_t length = frame.get(op.getHistory()).getColumns();
  for (auto [slot, limit] : llvm::enumerate(op.getLimits()))
    updateSlot(op.getAlgorithm(), limit, scales[slot],
               MutableArrayRef(history).slice(slot * length, length));
  frame.setFloats(op.getNewScales(), scales);
  frame.setFloats(op.getNewHistory(), history);
}
