// The body of a te.map, as tile primitives.

#ifndef TE_LIB_KERNEL_FUSION_MAPLOWERING_H
#define TE_LIB_KERNEL_FUSION_MAPLOWERING_H

#include "Tile.h"
#include "dialects/te/Ops.h"

namespace mlir::te::kernel {

/// Appends what `result` of a te.map needs, and no more. `lowered` has the body's values that are
/// there already, and `getOperand` gives the tile of an operand.
Tile lowerMapResult(OpBuilder &builder, OpResult result, DenseMap<Value, Tile> &lowered,
                    function_ref<Tile(OpOperand &)> getOperand);

/// A number as te.constant or arith.constant holds it.
Tile createSplat(OpBuilder &builder, Location loc, Type type, uint32_t bits);

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_FUSION_MAPLOWERING_H
