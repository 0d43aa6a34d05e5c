#include "Scales.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

static constexpr float kLargestFloat = std::numeric_limits<float>::max();
static constexpr float kLargestFp4 = 6;
/// The largest 4-bit code times the largest block scale.
static constexpr float kFp4Range = kLargestFp4 * 448;

/// `cap` replaces a quotient that overflows.
static Tile getScale(Tile amax, Type format, const APFloat &epsilon, bool powerOfTwo, float cap) {
  if (!epsilon.isZero())
    amax = ifGreater(epsilon.convertToFloat(), amax, epsilon.convertToFloat(), amax);
  // Replacing the amax rather than the scale keeps zero blocks off the division's slow path.
  float largest = getLargestValue(format);
  amax = ifGreater(amax, 0.0f, ifGreater(amax, kLargestFloat, largest, amax), largest);
  // Inputs whose cap is below 2^127 are never small enough to overflow.
  if (powerOfTwo)
    return compute(Function::PowerOfTwoQuotient, {largest, amax});
  Tile scale = largest / amax;
  return ifGreater(scale, kLargestFloat, cap, scale);
}

Tile kernel::computeScale(ComputeScaleOp op, Tile amax) {
  return getScale(amax, op.getFormat(), op.getEpsilon(), op.getPowerOfTwo(), kLargestFloat);
}

static BlockScaling scaleFp4Blocks(Type scaleFormat, Tile blockAmax, Tile tensorAmax) {
  Tile global = min(kFp4Range / tensorAmax, kLargestFloat);
  global = ifGreater(abs(tensorAmax), 0.0f, ifGreater(abs(global), 0.0f, global, 1.0f), 1.0f);
  Tile stored = roundTo(scaleFormat, blockAmax * (global * (1 / kLargestFp4)));
  return {min(1.0f / (stored * (1.0f / global)), kLargestFloat), stored};
}

BlockScaling kernel::scaleBlocks(BlockQuantizeOp op, Tile blockAmax, Tile tensorAmax) {
  QuantizedType type = op.getCopy().getType();
  Type format = getElementType(type);
  if (type.isFp4())
    return scaleFp4Blocks(type.getScaleType(), blockAmax, tensorAmax);
  if (type.getScaleType().isF32()) {
    Tile scale = getScale(blockAmax, format, op.getEpsilon(), op.getPowerOfTwo(),
                          getLargestValue(getElementType(op.getInput().getType())));
    return {scale,
            op.getPowerOfTwo() ? compute(Function::InvertPowerOfTwo, {scale}) : 1.0f / scale};
  }
  Tile stored = compute(Function::CeilToPowerOfTwo, {blockAmax * (1 / getLargestValue(format))});
  return {compute(Function::InvertPowerOfTwo, {stored}), stored};
}

Tile kernel::decodeFp4Scale(Tile scale, Tile tensorAmax) {
  return scale * tensorAmax * (1 / kFp4Range);
}

Tile kernel::getGlobalScale(Tile lhsAmax, Tile rhsAmax) {
  return lhsAmax * rhsAmax * (1 / (kFp4Range * kFp4Range));
}

Tile kernel::markLosses(Count count, Type format, Tile x, Tile scaled, Tile code) {
  auto ifFinite = [&](Operand then, Operand otherwise) {
    return ifGreater(std::numeric_limits<float>::infinity(), abs(x), then, otherwise);
  };
  switch (count) {
  case Count::Clipped:
    return ifFinite(ifGreater(abs(scaled), getLargestValue(format), 1.0f, 0.0f), 0.0f);
  case Count::Flushed:
    return ifFinite(ifGreater(std::numeric_limits<float>::min(), abs(code), x, 0.0f), 0.0f);
  case Count::NonFinite:
    return ifFinite(0.0f, 1.0f);
  }
  llvm_unreachable("unknown count");
}
