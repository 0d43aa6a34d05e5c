// Writes the tile programs of one group's kernel.

#ifndef TE_LIB_KERNEL_FUSION_OUTLINER_H
#define TE_LIB_KERNEL_FUSION_OUTLINER_H

#include "Fusion.h"
#include "Slots.h"
#include "lib/Kernel/CallBuilder.h"

namespace mlir::te::kernel {

/// Adds to `call` the tile programs that store the group's stored values and record its amaxes.
void outlineGroup(const Fusion &fusion, const FusionGroup &group, const ProgramDims &dims,
                  const Target &target, Slots &slots, CallBuilder &call);

/// Merges the tile programs of a kernel's body that load the same data, where a schedule allows.
void mergeTilePrograms(Block *body, const Target &target);

/// Joins the row reductions that do not wait for one another, so that they share an exchange.
void mergeRowReductions(TileProgramOp tileProgram);

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_FUSION_OUTLINER_H
