#include "Frame.h"
#include "te/Interpreter/Parallel.h"
#include "te/Interpreter/Random.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;

// No op fixes the order of a sum. Sums here are kept in double precision, which leaves a device's
// own rounding errors as the only difference.

template <class Term>
static float getMean(int64_t count, Term term) {
  double sum = 0;
  for (int64_t index = 0; index < count; ++index)
    sum += term(index);
  return float(sum) * (1 / float(count));
}

/// Adds up the runs of `length` values.
static Floats sumRuns(ArrayRef<float> values, int64_t length) {
  std::vector<double> sums(length);
  for (size_t first = 0; first < values.size(); first += length)
    for (int64_t index = 0; index < length; ++index)
      sums[index] += values[first + index];
  return {sums.begin(), sums.end()};
}

/// Calls `body` with the index of the first element of each run of `length` values.
template <class Body>
static void forEachRun(ArrayRef<float> values, int64_t length, Body body) {
  if (!values.empty())
    forEachIndex(int64_t(values.size()) / length, length, [&](int64_t run) { body(run * length); });
}

/// Normalizes a run in place, and returns the reciprocal of its deviation.
static float normalize(NormKind kind, float epsilon, float *x, int64_t length) {
  float mean = kind == NormKind::Layer ? getMean(length, [&](int64_t i) { return x[i]; }) : 0;
  float variance = getMean(length, [&](int64_t i) { return (x[i] - mean) * (x[i] - mean); });
  float reciprocal = 1 / std::sqrt(variance + epsilon);
  for (int64_t i = 0; i < length; ++i)
    x[i] = reciprocal * (x[i] - mean);
  return reciprocal;
}

static Floats getGain(const Frame &frame, Value gamma, bool zeroCentered) {
  Floats gain = frame.getFloats(gamma);
  if (zeroCentered)
    for (float &value : gain)
      value += 1;
  return gain;
}

void interpreter::evaluate(NormOp op, Frame &frame) {
  Floats values = frame.getFloats(op.getInput());
  Floats gain = getGain(frame, op.getGamma(), op.getZeroCentered());
  Floats beta = op.getBeta() ? frame.getFloats(op.getBeta()) : Floats();
  auto length = int64_t(gain.size());
  NormKind kind = op.getKind();
  float epsilon = op.getEpsilon().convertToFloat();
  forEachRun(values, length, [&](int64_t first) {
    float *y = &values[first];
    normalize(kind, epsilon, y, length);
    for (int64_t i = 0; i < length; ++i)
      y[i] = beta.empty() ? gain[i] * y[i] : gain[i] * y[i] + beta[i];
  });
  frame.setFloats(op, values);
}

void interpreter::evaluate(NormGradOp op, Frame &frame) {
  Floats grad = frame.getFloats(op.getGrad());
  Floats values = frame.getFloats(op.getInput());
  Floats gain = getGain(frame, op.getGamma(), op.getZeroCentered());
  Floats inputGrad(values.size());
  auto length = int64_t(gain.size());
  NormKind kind = op.getKind();
  float epsilon = op.getEpsilon().convertToFloat();
  forEachRun(values, length, [&](int64_t first) {
    float *y = &values[first];
    const float *dz = &grad[first];
    float reciprocal = normalize(kind, epsilon, y, length);
    auto weighted = [&](int64_t i) { return gain[i] * dz[i]; };
    float projection = getMean(length, [&](int64_t i) { return weighted(i) * y[i]; });
    float offset = kind == NormKind::Layer ? getMean(length, weighted) : 0;
    for (int64_t i = 0; i < length; ++i) {
      inputGrad[first + i] = reciprocal * (weighted(i) - (projection * y[i] + offset));
      y[i] *= dz[i];
    }
  });
  frame.setFloats(op.getInputGrad(), inputGrad);
  frame.setFloats(op.getGammaGrad(), sumRuns(values, length));
}

void interpreter::evaluate(RopeOp op, Frame &frame) {
  Tensor input = frame.get(op.getInput());
  Floats values = input.toFloats();
  Floats positions = frame.getFloats(op.getPositions());
  SmallVector<float> frequencies = op.computeFrequencies();
  auto pairs = int64_t(frequencies.size());
  auto headDim = int64_t(op.getHeadDim());
  int64_t columns = input.getColumns();
  int64_t pairStride = op.getInterleaved() ? 2 : 1;
  int64_t partner = op.getInterleaved() ? 1 : pairs;
  float direction = op.getInverse() ? -1 : 1;
  forEachIndex(input.getRows(), columns, [&](int64_t row) {
    for (int64_t pair = 0; pair < pairs; ++pair) {
      float angle = positions[row] * frequencies[pair];
      float sine = direction * std::sin(angle);
      float cosine = std::cos(angle);
      for (int64_t column = pair * pairStride; column < columns; column += headDim) {
        float &u = values[row * columns + column];
        float &v = values[row * columns + column + partner];
        std::tie(u, v) = std::pair(u * cosine - v * sine, v * cosine + u * sine);
      }
    }
  });
  frame.setFloats(op, values);
}

void interpreter::evaluate(AddOp op, Frame &frame) {
  Floats sums = frame.getFloats(op.getLhs());
  Floats addend = frame.getFloats(op.getRhs());
  forEachRun(sums, int64_t(addend.size()), [&](int64_t first) {
    for (size_t index = 0; index < addend.size(); ++index)
      sums[first + index] += addend[index];
  });
  frame.setFloats(op, sums);
}

void interpreter::evaluate(DropoutOp op, Frame &frame) {
  std::vector<int64_t> seed = frame.get(op.getSeed()).toIntegers();
  Dropout dropout(op.getRate().convertToFloat(), seed[0], seed[1], op.getStream());
  Floats values = frame.getFloats(op.getInput());
  int64_t columns = frame.get(op.getInput()).getColumns();
  forEachRun(values, columns,
             [&](int64_t first) { dropout.apply(first / columns, 0, &values[first], columns); });
  frame.setFloats(op, values);
}

void interpreter::evaluate(ColumnSumOp op, Frame &frame) {
  frame.setFloats(op, sumRuns(frame.getFloats(op.getInput()), getElementCount(frame.getShape(op))));
}
