#include "Casts.h"
#include "te/Interpreter/Scaling.h"
#include "llvm/ADT/SmallVectorExtras.h"

#include <bit>
#include <functional>
#include <limits>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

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

bool interpreter::isCold(float scale, ArrayRef<float> history) {
  auto isUsable = [](float value) { return std::isfinite(value) && value > 0; };
  return !isUsable(scale) || (scale == 1 && !(history.size() > 1 && isUsable(history.back())));
}

void interpreter::updateSlot(AmaxAlgorithm algorithm, float limit, float &scale,
                             MutableArrayRef<float> history, bool finiteOnly) {
  auto isSkipped = [&](float amax) { return finiteOnly && !std::isfinite(amax); };
  if (isSkipped(history.front()))
    history.front() = 0;
  // An idle slot does not age.
  if (history.front() == 0)
    return;
  float amax = history.front();
  if (algorithm == AmaxAlgorithm::Max)
    amax = computeAmax(llvm::filter_to_vector(history, std::not_fn(isSkipped)));
  std::rotate(history.begin(), history.begin() + 1, history.end());
  history.front() = 0;
  if (std::isfinite(amax) && amax > 0)
    scale = divideSaturating(limit, amax);
}

void Counts::add(ArrayRef<float> values, ArrayRef<float> scaled, const Tensor &codes, Type type) {
  if (!result)
    return;
  float largest = getLargestValue(getElementType(type));
  for (auto [value, product, code] : llvm::zip_equal(values, scaled, codes.toFloats())) {
    bool finite = std::isfinite(value);
    totals[size_t(Count::Clipped)] += finite && std::abs(product) > largest;
    totals[size_t(Count::Flushed)] += finite && value != 0 && code == 0;
    totals[size_t(Count::NonFinite)] += !finite;
  }
}

void Counts::set(Frame &frame) const {
  if (result)
    frame.setIntegers(result, totals);
}

void interpreter::evaluate(QuantizeOp op, Frame &frame) {
  auto first = cast<TypedValue<QuantizedType>>(op.getCopies().front());
  Groups groups = getGroups(frame, op.getGroups(), first);
  Floats scales = frame.getFloats(op.getScale());
  Counts counts(op.getCounts());
  std::vector<Quantized> parts;
  for (const Group &group : groups) {
    Tensor input = getRows(frame.get(op.getInput()), group);
    Floats scaled = input.toFloats();
    for (float &element : scaled)
      element = op.getNanOnInfinity() && std::isinf(element) ? kNan : element * scales[group.index];
    Tensor codes =
        Tensor::fromFloats(getDataType(getElementType(first.getType())), input.getShape(), scaled);
    if (op.getCounts())
      counts.add(input.toFloats(), scaled, codes, first.getType());
    parts.push_back({codes, 1 / scales[group.index], std::nullopt});
  }
  for (Value copy : op.getCopies())
    setQuantized(frame, copy, groups, parts);
  counts.set(frame);
}

void interpreter::evaluate(AmaxOp op, Frame &frame) {
  Floats amaxes;
  for (const Group &group :
       getGroups(frame, op.getGroups(), op.getInput(), getColumns(op.getType()))) {
    Tensor input = getRows(frame.get(op.getInput()), group);
    Floats values = op.getHadamard() ? transformHadamard(input) : input.toFloats();
    if (op.getFiniteOnly())
      llvm::erase_if(values, [](float value) { return std::isinf(value); });
    amaxes.push_back(computeAmax(values));
  }
  frame.setFloats(op, amaxes);
}

void interpreter::evaluate(ComputeScaleOp op, Frame &frame) {
  Floats values = frame.getFloats(op.getAmax());
  for (float &value : values)
    value = computeScale(value, getLargestValue(op.getFormat()), op.getEpsilon().convertToFloat(),
                         op.getPowerOfTwo());
  frame.setFloats(op, values);
}

void interpreter::evaluate(ReadScaleOp op, Frame &frame) {
  Floats all = frame.getFloats(op.getScales());
  auto scales = MutableArrayRef(all).slice(op.getSlot(), getColumns(op.getType()));
  if (op.getHistory()) {
    Floats history = frame.getFloats(op.getHistory());
    int64_t length = frame.get(op.getHistory()).getColumns();
    for (auto [index, scale, amax] : llvm::enumerate(scales, frame.getFloats(op.getAmax())))
      if (isCold(scale, ArrayRef(history).slice((op.getSlot() + index) * length, length)))
        scale = computeScale(amax, op.getLimit()->convertToFloat(),
                             /*epsilon=*/0, /*powerOfTwo=*/false);
  }
  frame.setFloats(op, scales);
}

void interpreter::evaluate(RecordAmaxOp op, Frame &frame) {
  Tensor history = frame.get(op.getHistory());
  Floats values = history.toFloats();
  if (frame.isRecording()) {
    for (auto [index, amax] : llvm::enumerate(frame.getFloats(op.getAmax()))) {
      float &pending = values[(op.getSlot() + index) * history.getColumns()];
      pending = std::fmax(pending, amax);
    }
  }
  frame.setFloats(op, values);
}

void interpreter::evaluate(UpdateScaleOp op, Frame &frame) {
  Floats scales = frame.getFloats(op.getScales());
  Floats history = frame.getFloats(op.getHistory());
  int64_t length = frame.get(op.getHistory()).getColumns();
  for (auto [slot, limit] : llvm::enumerate(op.getLimits()))
    updateSlot(op.getAlgorithm(), limit, scales[slot],
               MutableArrayRef(history).slice(slot * length, length), op.getFiniteOnly());
  frame.setFloats(op.getNewScales(), scales);
  frame.setFloats(op.getNewHistory(), history);
}
