// Norms, RoPE and dropout.

#include "Formulas.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

static Tile getMean(NormSettings norm, Tile sum) { return sum * (1.0f / float(norm.width)); }

static Tile getInverseDeviation(NormSettings norm, Tile sumOfSquares) {
  return compute(Function::Rsqrt, {getMean(norm, sumOfSquares) + norm.epsilon});
}

RowStatistics kernel::measureRows(NormSettings norm, Tile x) {
  Tile mean;
  if (norm.kind == NormKind::Layer) {
    mean = getMean(norm, rowSums({x})[0]);
    x = x - mean;
  }
  return {getInverseDeviation(norm, rowSums({x * x})[0]), mean};
}

Tile kernel::normalize(Tile x, RowStatistics statistics) {
  return (statistics.mean.getValue() ? x - statistics.mean : x) * statistics.inverseDeviation;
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
  // A table that repeats shows the CUDA compiler that partners share a sine and a cosine.
  bool repeats =
      distance % ScheduleAttr::kVectorColumns == 0 && 2 * pairs == int64_t(rope.getHeadDim());
  SmallVector<float> table(repeats ? pairs : rope.getHeadDim());
  for (int64_t column = 0; column < std::min<int64_t>(2 * pairs, table.size()); ++column) {
    float frequency = frequencies[rope.getInterleaved() ? column / 2 : column % pairs];
    table[column] = rope.getInverse() ? -frequency : frequency;
  }
  OpBuilder builder = x.getBuilder();
  Tile angle = position * Tile(TableOp::create(builder, rope.getLoc(), table));
  Tile partner(RotateHalfOp::create(builder, rope.getLoc(), x.getValue(), distance, 2 * pairs));
  Tile turned = fma(partner, compute(Function::Sin, {angle}), x * compute(Function::Cos, {angle}));
  if (2 * pairs == int64_t(rope.getHeadDim()))
    return turned;
  SmallVector<float> rotates(rope.getHeadDim());
  std::fill_n(rotates.begin(), 2 * pairs, 1.0f);
  return ifGreater(Tile(TableOp::create(builder, rope.getLoc(), rotates)), 0.0f, turned, x);
}

Tile kernel::drop(float rate, Tile x, Tile bits) {
  return ifGreater(std::round(rate * 65536), bits, 0.0f, x * (1 / (1 - rate)));
}
