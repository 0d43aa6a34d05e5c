// Norms, RoPE, dropout and scales.

#include "Formulas.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

static Tile getMean(NormSettings norm, Tile sum) { return sum * (1.0f / float(norm.width)); }

static Tile getInverseDeviation(NormSettings norm, Tile sumOfSquares) {
  return compute(Function::Rsqrt, {getMean(norm, sumOfSquares) + norm.epsilon});
}

Tile kernel::normalize(NormSettings norm, Tile x) {
  if (norm.kind == NormKind::Layer)
    x = x - getMean(norm, rowSums({x})[0]);
  return x * getInverseDeviation(norm, rowSums({x * x})[0]);
}

NormGradients kernel::differentiateNorm(NormSettings norm, Tile grad, Tile x, Tile gamma) {
  Tile weighted = grad * gamma, centredGrad = weighted;
  if (norm.kind == NormKind::Layer) {
    SmallVector<Tile> sums = rowSums({x, weighted});
    x = x - getMean(norm, sums[0]);
    centredGrad = weighted - getMean(norm, sums[1]);
  }
  // The projection is taken on x and scaled afterwards, so that both sums share an exchange.
  SmallVector<Tile> sums = rowSums({x * x, weighted * x});
  Tile inverse = getInverseDeviation(norm, sums[0]);
  Tile normalized = x * inverse;
  Tile projection = getMean(norm, sums[1]) * inverse;
  return {fma(normalized, 0.0f - projection, centredGrad) * inverse, grad * normalized};
}

Tile kernel::rotate(RopeOp rope, Tile x, Tile position) {
  SmallVector<float> frequencies = rope.computeFrequencies();
  int64_t pairs = int64_t(frequencies.size()), distance = rope.getInterleaved() ? 1 : pairs;
  // With the first of a pair turning the other way, both take x cos + partner sin.
  SmallVector<float> signedFrequencies(rope.getHeadDim()), rotates(rope.getHeadDim());
  for (int64_t column = 0; column < 2 * pairs; ++column) {
    float frequency = frequencies[rope.getInterleaved() ? column / 2 : column % pairs];
    bool isFirst = column % (2 * distance) < distance;
    signedFrequencies[column] = isFirst != rope.getInverse() ? -frequency : frequency;
    rotates[column] = 1;
  }
  OpBuilder builder = x.getBuilder();
  Tile angle = position * Tile(TableOp::create(builder, rope.getLoc(), signedFrequencies));
  Tile partner(PairOp::create(builder, rope.getLoc(), x.getValue(), distance, 2 * pairs));
  Tile turned = fma(partner, compute(Function::Sin, {angle}), x * compute(Function::Cos, {angle}));
  if (2 * pairs == int64_t(rope.getHeadDim()))
    return turned;
  return ifGreater(Tile(TableOp::create(builder, rope.getLoc(), rotates)), 0.0f, turned, x);
}

Tile kernel::drop(float rate, Tile x, Tile bits) {
  return ifGreater(std::round(rate * 65536), bits, 0.0f, x * (1 / (1 - rate)));
}

Tile kernel::computeScale(ComputeScaleOp op, Tile amax) {
  constexpr float kLargest = std::numeric_limits<float>::max();
  float epsilon = op.getEpsilon().convertToFloat();
  amax = ifGreater(epsilon, amax, epsilon, amax);
  Tile scale = min(getLargestValue(op.getFormat()) / amax, kLargest);
  if (op.getPowerOfTwo())
    scale = compute(Function::FloorToPowerOfTwo, {scale});
  return ifGreater(amax, 0.0f, ifGreater(amax, kLargest, 1.0f, scale), 1.0f);
}
