// The scales of every recipe, and what a cast loses, as tile primitives.

#ifndef TE_LIB_KERNEL_FUSION_SCALES_H
#define TE_LIB_KERNEL_FUSION_SCALES_H

#include "Tile.h"
#include "dialects/te/Ops.h"

namespace mlir::te::kernel {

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

#endif // TE_LIB_KERNEL_FUSION_SCALES_H
