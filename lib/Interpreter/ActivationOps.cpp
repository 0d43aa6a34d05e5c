#include "Frame.h"
#include "te/Interpreter/Parallel.h"

#include <numbers>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;

namespace {

/// A function's value and derivative at one point.
struct Point {
  float value;
  float slope;
};

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

Point logistic(float x) {
  float s = sigmoid(x);
  return {s, s * (1 - s)};
}

/// x * sigmoid(alpha * x).
Point swish(float x, float alpha) {
  Point s = logistic(alpha * x);
  return {x * s.value, alpha * x * s.slope + s.value};
}

/// beta * tanh(x / beta).
Point softClamp(float x, float beta) {
  float t = std::tanh(x / beta);
  return {beta * t, 1 - t * t};
}

Point tanhGelu(float x) {
  float t = std::tanh(x * (0.79788456F + 0.03567741F * x * x));
  return {x * (0.5F + 0.5F * t),
          0.5F * x * ((1 - t * t) * (0.79788456F + 0.1070322243F * x * x)) + 0.5F * (1 + t)};
}

Point erfGelu(float x) {
  constexpr float kRootHalf = std::numbers::sqrt2_v<float> / 2;
  float cumulative = 0.5F + 0.5F * std::erf(x * kRootHalf);
  float density = std::numbers::inv_sqrtpi_v<float> * kRootHalf * std::exp(-0.5F * x * x);
  return {x * cumulative, cumulative + x * density};
}

/// x * tanh(softplus(x)).
Point mish(float x) {
  float t = std::tanh(std::log1p(std::exp(x)));
  return {x * t, t + x * (1 - t * t) * sigmoid(x)};
}

/// A plain activation gives `activate(x)`, and a gated one `activate(a) * gate(b)`.
class Function {
public:
  Function(Activation kind, std::optional<ArrayRef<float>> given)
      : kind(kind), parameters(getActivationParameters(kind, given)) {}

  Point activate(float x) const {
    switch (kind) {
    case Activation::Gelu:
    case Activation::Geglu:
      return tanhGelu(x);
    case Activation::ErfGelu:
    case Activation::ErfGeglu:
      return erfGelu(x);
    case Activation::Qgelu:
    case Activation::Qgeglu:
      return swish(x, 1.702F);
    case Activation::Silu:
    case Activation::Swiglu:
      return swish(x, 1);
    case Activation::Relu:
    case Activation::Reglu:
      return x > 0 ? Point{x, 1} : Point{0, 0};
    case Activation::Srelu:
    case Activation::Sreglu:
      return x > 0 ? Point{x * x, 2 * x} : Point{0, 0};
    case Activation::Glu:
      return logistic(x);
    case Activation::ClampedSwiglu: {
      float limit = parameters[0];
      Point clamped = swish(std::fmin(x, limit), parameters[1]);
      return {clamped.value, x > limit ? 0 : clamped.slope};
    }
    case Activation::SituGlu: {
      Point t = softClamp(x, parameters[0]);
      Point s = logistic(x);
      return {t.value * s.value, t.slope * s.value + t.value * s.slope};
    }
    case Activation::Mish:
    case Activation::MishGlu:
      return mish(x);
    }
    llvm_unreachable("unknown activation");
  }

  Point gate(float x) const {
    if (kind == Activation::SituGlu)
      return softClamp(x, parameters[1]);
    if (kind != Activation::ClampedSwiglu)
      return {x, 1};
    float limit = parameters[0];
    return {std::fmin(std::fmax(x, -limit), limit) + parameters[2],
            std::abs(x) > limit ? 0.0F : 1.0F};
  }

private:
  Activation kind;
  SmallVector<float> parameters;
};

/// What one element costs, in copies of one.
constexpr int64_t kElementCost = 8;

/// Where the first half of a gated input has the element for `index` of the result.
int64_t getActivatedIndex(int64_t index, int64_t half) { return index + index / half * half; }

} // namespace

void interpreter::evaluate(ActivationOp op, Frame &frame) {
  Function function(op.getKind(), op.getParameters());
  Floats input = frame.getFloats(op.getInput());
  Floats result(getElementCount(frame.getShape(op)));
  bool gated = isGated(op.getKind());
  int64_t half = frame.get(op.getInput()).getColumns() / 2;
  forEachIndex(int64_t(result.size()), kElementCost, [&](int64_t index) {
    if (!gated) {
      result[index] = function.activate(input[index]).value;
      return;
    }
    int64_t first = getActivatedIndex(index, half);
    result[index] =
        function.activate(input[first]).value * function.gate(input[first + half]).value;
  });
  frame.setFloats(op, result);
}

void interpreter::evaluate(ActivationGradOp op, Frame &frame) {
  Function function(op.getKind(), op.getParameters());
  Floats grad = frame.getFloats(op.getGrad());
  Floats input = frame.getFloats(op.getInput());
  Floats result(input.size());
  bool gated = isGated(op.getKind());
  int64_t half = frame.get(op.getInput()).getColumns() / 2;
  forEachIndex(int64_t(grad.size()), kElementCost, [&](int64_t index) {
    if (!gated) {
      result[index] = function.activate(input[index]).slope * grad[index];
      return;
    }
    int64_t first = getActivatedIndex(index, half);
    Point a = function.activate(input[first]);
    Point b = function.gate(input[first + half]);
    result[first] = (a.slope * grad[index]) * b.value;
    result[first + half] = (grad[index] * a.value) * b.slope;
  });
  frame.setFloats(op, result);
}
