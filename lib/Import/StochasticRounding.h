// Stochastic rounding to BF16, in the scalar ops of a te.map.

#ifndef TE_LIB_IMPORT_STOCHASTICROUNDING_H
#define TE_LIB_IMPORT_STOCHASTICROUNDING_H

#include "dialects/te/Scalar.h"

namespace mlir::te {

/// From the result of te.random_bits to what addRoundingNoise takes.
Scalar getRoundingNoise(Scalar bits);

/// A number whose nearest in BF16 is one of the two around `x`, such that the mean over all noises
/// is `x`. A number that BF16 holds stays as it is. From 2^104 on, there is no noise.
Scalar addRoundingNoise(Scalar x, Scalar noise);

} // namespace mlir::te

#endif // TE_LIB_IMPORT_STOCHASTICROUNDING_H
