// The arithmetic of te ops, as tile primitives. What a caller leaves unused is erased later.

#ifndef TE_LIB_KERNEL_FORMULAS_H
#define TE_LIB_KERNEL_FORMULAS_H

#include "Tile.h"
#include "dialects/te/Ops.h"

namespace mlir::te::kernel {

/// A function and its derivative at one point.
struct Curve {
  Tile value;
  Tile slope;
};

/// The factor that an activation makes of its input, or of the first half if it is gated.
Curve activate(Activation kind, ArrayRef<float> parameters, Tile x);

/// The factor that a gated activation makes of the second half. No slope stands for 1.
Curve gate(Activation kind, ArrayRef<float> parameters, Tile x);

/// A norm over segments of `width` columns.
struct NormSettings {
  NormKind kind;
  int64_t width;
  float epsilon;
};

/// `x` at zero mean, if the kind centres it, and unit variance.
Tile normalize(NormSettings norm, Tile x);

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

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_FORMULAS_H
