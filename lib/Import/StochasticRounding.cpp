#include "lib/Import/StochasticRounding.h"

using namespace mlir;
using namespace mlir::te;

/// The largest power of two that is not above |x|, with the sign of `x`, by Rump's "unit in the
/// first place". A body cannot look at the bits of a float, but its products and sums are rounded
/// exactly as written.
static Scalar getLeadingPower(Scalar x) {
  Scalar spread = x * (0x1p23f + 1);
  return spread - spread * (1 - 0x1p-24f);
}

/// It is uniform within half the spacing that BF16 has above 1. It stays one spacing of FP32 short
/// of either end, where a sum would be a tie.
Scalar te::getRoundingNoise(Scalar bits) {
  constexpr double kMiddle = 65535 / 2.0, kReach = 0x1p-8 - 0x1p-23;
  return fma(bits, float(kReach / kMiddle), float(-kReach));
}

Scalar te::addRoundingNoise(Scalar x, Scalar noise) {
  Scalar power = getLeadingPower(x);
  Scalar noisy = fma(noise, power, x);
  // Below the power the spacing is finer, and `x` itself has the power as its nearest. The power is
  // a NaN if its products overflow.
  Scalar size = apply(ScalarKind::Abs, {noisy});
  return select(isGreater(size, apply(ScalarKind::Abs, {power})), noisy, x);
}
