// The arithmetic of te ops, as tile primitives. What a caller leaves unused is erased later.

#ifndef TE_LIB_KERNEL_FUSION_FORMULAS_H
#define TE_LIB_KERNEL_FUSION_FORMULAS_H

#include "Tile.h"
#include "dialects/te/Ops.h"

namespace mlir::te::kernel {

/// A function and its derivative at one point.
struct ValueAndDerivative {
  Tile value;
  Tile derivative;
};

/// The factor that an activation makes of its input, or of the first half if it is gated.
ValueAndDerivative activate(Activation kind, ArrayRef<float> parameters, Tile x);

/// The factor that a gated activation makes of the second half. No derivative stands for 1.
ValueAndDerivative gate(Activation kind, ArrayRef<float> parameters, Tile x);

/// A norm over segments of `width` columns.
struct NormSettings {
  NormKind kind;
  int64_t width;
  float epsilon;
};

struct RowStatistics {
  Tile inverseDeviation;
  /// Null if the kind does not centre.
  Tile mean;
};

RowStatistics measureRows(NormSettings norm, Tile x);

Tile normalize(Tile x, RowStatistics statistics);

struct NormGradients {
  Tile input;
  /// What is summed over all rows.
  Tile gamma;
};

NormGradients differentiateNorm(NormSettings norm, Tile grad, Tile x, Tile gamma);

Tile rotate(RopeOp rope, Tile x, Tile position);

/// `bits` is a te_kernel.random.
Tile drop(float rate, Tile x, Tile bits);

Tile computeScale(ComputeScaleOp op, Tile amax);

struct BlockScaling {
  /// Multiplies each element before it is narrowed.
  Tile factor;
  /// What the scale array holds.
  Tile stored;
};

/// `tensorAmax` is the op's `amax` operand, if it has one.
BlockScaling scaleBlocks(BlockQuantizeOp op, Tile blockAmax, Tile tensorAmax);

/// The factor that decodes a 4-bit code.
Tile decodeFp4Scale(Tile scale, Tile tensorAmax);

Tile getGlobalScale(Tile lhsAmax, Tile rhsAmax);

/// Not zero where an element falls under `count`. `code` is `scaled` after rounding.
Tile markLosses(Count count, Type format, Tile x, Tile scaled, Tile code);

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_FUSION_FORMULAS_H
