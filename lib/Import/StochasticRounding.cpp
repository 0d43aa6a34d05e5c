#include "lib/Import/StochasticRounding.h"

using namespace mlir;
using namespace mlir::te;

/// The largest power of two that is not above |x|, by Rump's "unit in the first place". A body
/// cannot look at the bits of a float, but its products and sums are rounded exactly as written.
static Scalar getLeadingPower(Scalar x) {
  Scalar spread = x * (0x1p23f + 1);
  return apply(ScalarKind::Abs, {spread - spread * (1 - 0x1p-24f)});
}

Scalar te::roundStochastically(Scalar x, Scalar bits) {
  Scalar power = getLeadingPower(x);
  // Around this number, FP32 has the spacing that BF16 has around x.
  Scalar shift = power * 0x1.8p16f;
  Scalar nearest = (x + shift) - shift;
  Scalar rest = x - nearest, spacing = power * 0x1p-7f;
  Scalar other = nearest + select(isGreater(rest, 0.0f), spacing, -spacing);
  Scalar takesOther = isGreater(apply(ScalarKind::Abs, {rest}) * 0x1p16f, bits * spacing);
  // The power is a NaN if its products overflow.
  return select(isEqual(nearest, nearest), select(takesOther, other, nearest), x);
}
