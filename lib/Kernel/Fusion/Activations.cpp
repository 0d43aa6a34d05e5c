// Each activation and its derivative. A new one needs nothing else to fuse with every recipe.

#include "Formulas.h"

#include <numbers>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

static ValueAndDerivative sigmoid(Tile x) {
  Tile value = compute(Function::Sigmoid, {x});
  return {value, value * (1.0f - value)};
}

/// x * sigmoid(u), where `stretch` is x times the derivative of u.
static ValueAndDerivative timesSigmoid(Tile x, Tile u, Tile stretch) {
  ValueAndDerivative factor = sigmoid(u);
  return {x * factor.value, fma(stretch, factor.derivative, factor.value)};
}

/// The tanh form, with 0.5 + 0.5 tanh(u) as sigmoid(2u): cheaper, and accurate in the left tail.
static ValueAndDerivative gelu(Tile x) {
  Tile square = x * x;
  return timesSigmoid(x, x * fma(square, 2 * 0.03567741f, 2 * 0.79788456f),
                      x * fma(square, 2 * 0.1070322243f, 2 * 0.79788456f));
}

static ValueAndDerivative erfGelu(Tile x) {
  constexpr float kInverseRootTwo = std::numbers::sqrt2 / 2;
  constexpr float kPeakDensity = std::numbers::inv_sqrtpi * std::numbers::sqrt2 / 2;
  Tile below = fma(compute(Function::Erf, {x * kInverseRootTwo}), 0.5f, 0.5f);
  Tile density = compute(Function::Exp, {x * x * -0.5f}) * kPeakDensity;
  return {x * below, fma(x, density, below)};
}

static ValueAndDerivative swish(Tile x, float alpha) {
  Tile u = x * alpha;
  return timesSigmoid(x, u, u);
}

/// beta * tanh(x / beta).
static ValueAndDerivative softCap(Tile x, float beta) {
  Tile tanh = compute(Function::Tanh, {x * (1 / beta)});
  return {tanh * beta, 1.0f - tanh * tanh};
}

/// x * tanh(softplus(x)). With e = exp(x) and n = e * (e + 2), that factor is n / (n + 2).
static ValueAndDerivative mish(Tile x) {
  // From here on the factor is 1 in FP32, and soon n would overflow. A NaN stays one.
  constexpr float kSaturated = 20;
  Tile capped = ifGreater(x, kSaturated, kSaturated, x);
  Tile e = compute(Function::Exp, {capped});
  Tile n = e * (e + 2.0f);
  // Much cheaper than a division.
  Tile root = compute(Function::Rsqrt, {n + 2.0f});
  Tile inverse = root * root, factor = n * inverse;
  return {x * factor, fma(capped * 4.0f * inverse, fma(e, e, e) * inverse, factor)};
}

ValueAndDerivative kernel::activate(Activation kind, ArrayRef<float> parameters, Tile x) {
  switch (kind) {
  case Activation::Gelu:
  case Activation::Geglu:
    return gelu(x);
  case Activation::ErfGelu:
  case Activation::ErfGeglu:
    return erfGelu(x);
  case Activation::Qgelu:
  case Activation::Qgeglu:
    return swish(x, 1.702f);
  case Activation::Silu:
  case Activation::Swiglu:
    return timesSigmoid(x, x, x);
  case Activation::Relu:
  case Activation::Reglu:
    return {max(x, 0.0f), ifGreater(x, 0.0f, 1.0f, 0.0f)};
  case Activation::Srelu:
  case Activation::Sreglu:
    return {ifGreater(x, 0.0f, x * x, 0.0f), max(x * 2.0f, 0.0f)};
  case Activation::Glu:
    return sigmoid(x);
  case Activation::ClampedSwiglu: {
    float limit = parameters[0];
    ValueAndDerivative inside = swish(min(x, limit), parameters[1]);
    return {inside.value, ifGreater(x, limit, 0.0f, inside.derivative)};
  }
  case Activation::SituGlu: {
    ValueAndDerivative cap = softCap(x, parameters[0]), factor = sigmoid(x);
    return {cap.value * factor.value,
            fma(cap.derivative, factor.value, cap.value * factor.derivative)};
  }
  case Activation::Mish:
  case Activation::MishGlu:
    return mish(x);
  }
  llvm_unreachable("unknown activation");
}

ValueAndDerivative kernel::gate(Activation kind, ArrayRef<float> parameters, Tile x) {
  if (kind == Activation::ClampedSwiglu) {
    float limit = parameters[0];
    return {max(min(x, limit), -limit) + parameters[2], ifGreater(abs(x), limit, 0.0f, 1.0f)};
  }
  if (kind == Activation::SituGlu)
    return softCap(x, parameters[1]);
  return {x, Tile()};
}
