// Stochastic rounding to BF16, in the scalar ops of a te.map.

#ifndef TE_LIB_IMPORT_STOCHASTICROUNDING_H
#define TE_LIB_IMPORT_STOCHASTICROUNDING_H

#include "dialects/te/Scalar.h"

namespace mlir::te {

/// One of the two BF16 numbers around `x`, such that the mean over all `bits` of te.random_bits is
/// `x`. A number that BF16 holds stays as it is. From 2^104 on, and for subnormal numbers, the
/// result is left to be rounded to the nearest.
Scalar roundStochastically(Scalar x, Scalar bits);

} // namespace mlir::te

#endif // TE_LIB_IMPORT_STOCHASTICROUNDING_H
