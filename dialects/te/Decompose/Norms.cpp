// LayerNorm, RMSNorm and their gradients, in primitives.

#include "Matrices.h"
#include "dialects/te/Scalar.h"

using namespace mlir;
using namespace mlir::te;

namespace {

/// What a norm and its gradient share.
class NormBuilder {
public:
  template <class Op>
  NormBuilder(ImplicitLocOpBuilder &builder, Op op)
      : input(asMatrix(builder, op.getInput())),
        full(withElementType(input.getType(), builder.getF32Type())),
        isCentered(op.getKind() == NormKind::Layer), builder(builder),
        width(getColumns(op.getGamma().getType())), epsilon(op.getEpsilon().convertToFloat()),
        hasZeroCenteredGamma(op.getZeroCentered()) {}

  Value sum(Value terms) const {
    return ReduceOp::create(builder, Reduction::Sum, terms, ReductionScope::PerRow,
                            builder.getI64IntegerAttr(width));
  }

  Value average(Value terms) const {
    Value sums = sum(terms);
    return map(builder, sums.getType(), [&](Scalar each) { return getMean(each); }, sums)[0];
  }

  Value getInverseDeviation(Value squares) const {
    Value sums = sum(squares);
    auto invert = [&](Scalar each) { return apply(ScalarKind::Rsqrt, {getMean(each) + epsilon}); };
    return map(builder, sums.getType(), invert, sums)[0];
  }

  Scalar getGain(Scalar gamma) const { return hasZeroCenteredGamma ? gamma + 1.0f : gamma; }
  static Scalar center(Scalar x, Scalar mean) { return mean ? x - mean : x; }

  Value input;
  /// FP32, in the shape of `input`.
  Type full;
  bool isCentered;

private:
  Scalar getMean(Scalar sum) const { return sum * (1.0f / float(width)); }

  ImplicitLocOpBuilder &builder;
  int64_t width;
  float epsilon;
  bool hasZeroCenteredGamma;
};

} // namespace

SmallVector<Value> NormOp::decompose(ImplicitLocOpBuilder &builder) {
  NormBuilder norm(builder, *this);
  Value means = norm.isCentered ? norm.average(norm.input) : Value();
  auto square = [](Scalar x, Scalar mean) {
    x = NormBuilder::center(x, mean);
    return x * x;
  };
  Value inverses = norm.getInverseDeviation(map(builder, norm.full, square, norm.input, means)[0]);
  auto normalize = [&](Scalar x, Scalar mean, Scalar inverse, Scalar gamma, Scalar beta) {
    Scalar normalized = NormBuilder::center(x, mean) * inverse, gain = norm.getGain(gamma);
    return beta ? fma(gain, normalized, beta) : gain * normalized;
  };
  Value result = map(builder, withShape(getType(), getShape(norm.full)), normalize, norm.input,
                     means, inverses, getGamma(), getBeta())[0];
  return {reshapeTo(builder, getType(), result)};
}

// Every map here takes the gradient, so that none of them can run before that is known.
SmallVector<Value> NormGradOp::decompose(ImplicitLocOpBuilder &builder) {
  NormBuilder norm(builder, *this);
  Value grads = asMatrix(builder, getGrad());
  Type fulls[] = {norm.full, norm.full};
  Value means, weightedMeans;
  if (norm.isCentered) {
    auto weigh = [&](Scalar grad, Scalar x, Scalar gamma) {
      return Scalars{x, grad * norm.getGain(gamma)};
    };
    ValueRange terms = map(builder, fulls, weigh, grads, norm.input, getGamma());
    means = norm.average(terms[0]);
    weightedMeans = norm.average(terms[1]);
  }

  // The projection is taken on x and scaled afterwards, so that both sums share an exchange.
  auto multiply = [&](Scalar grad, Scalar x, Scalar gamma, Scalar mean) {
    x = NormBuilder::center(x, mean);
    return Scalars{x * x, grad * norm.getGain(gamma) * x};
  };
  ValueRange products = map(builder, fulls, multiply, grads, norm.input, getGamma(), means);
  Value inverses = norm.getInverseDeviation(products[0]), projections = norm.average(products[1]);

  auto differentiate = [&](Scalar grad, Scalar x, Scalar gamma, Scalar mean, Scalar weightedMean,
                           Scalar inverse, Scalar projection) {
    Scalar weighted = NormBuilder::center(grad * norm.getGain(gamma), weightedMean);
    Scalar normalized = NormBuilder::center(x, mean) * inverse;
    Scalar inputGrad = fma(normalized, 0.0f - projection * inverse, weighted) * inverse;
    return Scalars{inputGrad, grad * normalized};
  };
  Type types[] = {withShape(getInputGrad().getType(), getShape(norm.full)), norm.full};
  ValueRange results = map(builder, types, differentiate, grads, norm.input, getGamma(), means,
                           weightedMeans, inverses, projections);
  Value gammaGrad = ReduceOp::create(builder, getGammaGrad().getType(), Reduction::Sum, results[1],
                                     ReductionScope::PerColumn,
                                     builder.getI64IntegerAttr(getColumns(getGamma().getType())));
  return {reshapeTo(builder, getInputGrad().getType(), results[0]), gammaGrad};
}
