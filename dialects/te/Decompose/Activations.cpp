// Each activation and its derivative. A new one needs nothing else to fuse with every recipe.

#include "dialects/te/Scalar.h"

#include <numbers>

using namespace mlir;
using namespace mlir::te;
using enum ScalarKind;

namespace {

/// A function and its derivative at one point. What a caller leaves unused is erased.
struct ValueAndDerivative {
  Scalar value;
  Scalar derivative;
};

} // namespace

static Scalar ifGreater(ScalarOperand a, ScalarOperand b, ScalarOperand then,
                        ScalarOperand otherwise) {
  return select(isGreater(a, b), then, otherwise);
}

static ValueAndDerivative sigmoid(Scalar x) {
  Scalar value = approximate(1.0f / (1.0f + apply(Exp, {-x})));
  return {value, value * (1.0f - value)};
}

/// x * sigmoid(u), where `stretch` is x times the derivative of u.
static ValueAndDerivative timesSigmoid(Scalar x, Scalar u, Scalar stretch) {
  ValueAndDerivative factor = sigmoid(u);
  return {x * factor.value, fma(stretch, factor.derivative, factor.value)};
}

/// The tanh form, with 0.5 + 0.5 tanh(u) as sigmoid(2u): cheaper, and accurate in the left tail.
static ValueAndDerivative gelu(Scalar x) {
  Scalar square = x * x;
  return timesSigmoid(x, x * fma(square, 2 * 0.03567741f, 2 * 0.79788456f),
                      x * fma(square, 2 * 0.1070322243f, 2 * 0.79788456f));
}

static ValueAndDerivative erfGelu(Scalar x) {
  constexpr float kInverseRootTwo = std::numbers::sqrt2 / 2;
  constexpr float kPeakDensity = std::numbers::inv_sqrtpi * std::numbers::sqrt2 / 2;
  Scalar below = fma(apply(Erf, {x * kInverseRootTwo}), 0.5f, 0.5f);
  Scalar density = apply(Exp, {x * x * -0.5f}) * kPeakDensity;
  return {x * below, fma(x, density, below)};
}

static ValueAndDerivative swish(Scalar x, float alpha) {
  Scalar u = x * alpha;
  return timesSigmoid(x, u, u);
}

/// beta * tanh(x / beta).
static ValueAndDerivative softCap(Scalar x, float beta) {
  Scalar tanh = apply(Tanh, {x * (1 / beta)});
  return {tanh * beta, 1.0f - tanh * tanh};
}

/// x * tanh(softplus(x)). With e = exp(x) and n = e * (e + 2), that factor is n / (n + 2).
static ValueAndDerivative mish(Scalar x) {
  // From here on the factor is 1 in FP32, and soon n would overflow. A NaN stays one.
  constexpr float kSaturated = 20;
  Scalar capped = ifGreater(x, kSaturated, kSaturated, x);
  Scalar e = apply(Exp, {capped});
  Scalar n = e * (e + 2.0f);
  // Much cheaper than a division.
  Scalar root = apply(Rsqrt, {n + 2.0f});
  Scalar inverse = root * root, factor = n * inverse;
  return {x * factor, fma(capped * 4.0f * inverse, fma(e, e, e) * inverse, factor)};
}

/// The factor that an activation makes of its input, or of the first half if it is gated.
static ValueAndDerivative activate(Activation kind, ArrayRef<float> parameters, Scalar x) {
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
    return {apply(MaxNum, {x, 0.0f}), ifGreater(x, 0.0f, 1.0f, 0.0f)};
  case Activation::Srelu:
  case Activation::Sreglu:
    return {ifGreater(x, 0.0f, x * x, 0.0f), apply(MaxNum, {x * 2.0f, 0.0f})};
  case Activation::Glu:
    return sigmoid(x);
  case Activation::ClampedSwiglu: {
    float limit = parameters[0];
    ValueAndDerivative inside = swish(apply(MinNum, {x, limit}), parameters[1]);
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

/// The factor that a gated activation makes of the second half. No derivative stands for 1.
static ValueAndDerivative gate(Activation kind, ArrayRef<float> parameters, Scalar x) {
  if (kind == Activation::ClampedSwiglu) {
    float limit = parameters[0];
    // In the interpreter's order, which decides the limit that a NaN becomes.
    return {apply(MinNum, {apply(MaxNum, {x, -limit}), limit}) + parameters[2],
            ifGreater(apply(Abs, {x}), limit, 0.0f, 1.0f)};
  }
  if (kind == Activation::SituGlu)
    return softCap(x, parameters[1]);
  return {x, Scalar()};
}

/// The input, and null, or the two halves of a gated one.
static std::pair<Value, Value> split(ImplicitLocOpBuilder &builder, Activation kind, Value input) {
  if (!isGated(kind))
    return {input, nullptr};
  Shape shape = getShape(input.getType());
  shape.back().bound /= 2;
  Type half = withShape(input.getType(), shape);
  Value first = SliceOp::create(builder, half, input, shape.size() - 1, 0);
  return {first, SliceOp::create(builder, half, input, shape.size() - 1, shape.back().bound)};
}

std::string ActivationOp::getCompositeLabel() { return stringifyActivation(getKind()).str(); }

SmallVector<Value> ActivationOp::decompose(ImplicitLocOpBuilder &builder) {
  SmallVector<float> parameters = getActivationParameters(getKind(), getParameters());
  auto compute = [&](Scalar a, Scalar b) {
    Scalar first = activate(getKind(), parameters, a).value;
    return b ? first * gate(getKind(), parameters, b).value : first;
  };
  auto [first, second] = split(builder, getKind(), getInput());
  return map(builder, getType(), compute, first, second);
}

std::string ActivationGradOp::getCompositeLabel() {
  return (stringifyActivation(getKind()) + "_grad").str();
}

SmallVector<Value> ActivationGradOp::decompose(ImplicitLocOpBuilder &builder) {
  SmallVector<float> parameters = getActivationParameters(getKind(), getParameters());
  auto compute = [&](Scalar grad, Scalar a, Scalar b) -> Scalars {
    ValueAndDerivative first = activate(getKind(), parameters, a);
    if (!b)
      return {first.derivative * grad};
    ValueAndDerivative second = gate(getKind(), parameters, b);
    Scalar ofFirst = first.derivative * grad * second.value, product = grad * first.value;
    return {ofFirst, second.derivative ? product * second.derivative : product};
  };
  auto [first, second] = split(builder, getKind(), getInput());
  SmallVector<Type, 2> types(second ? 2 : 1, withShape(getType(), getShape(first.getType())));
  ValueRange parts = map(builder, types, compute, getGrad(), first, second);
  if (!second)
    return parts;
  return {ConcatOp::create(builder, getType(), parts, getType().getRank() - 1)};
}
