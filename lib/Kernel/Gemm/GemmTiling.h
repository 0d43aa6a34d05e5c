// Chooses the tiling of a generated GEMM, and the schedules of its epilogue.

#ifndef TE_LIB_KERNEL_GEMM_GEMMTILING_H
#define TE_LIB_KERNEL_GEMM_GEMMTILING_H

#include "GemmRules.h"
#include "lib/Kernel/Schedule/Schedule.h"

namespace mlir::te::kernel {

/// A copy of a kernel with a mainloop and no schedules, with the tiling and the schedules that the
/// model finds fastest among those that `choice` allows. Null if none fits.
OwningOpRef<KernelOp> tileGemm(KernelOp kernel, const ProgramDims &dims, const Target &target,
                               const GemmChoice &choice, const Preferences &preferences);

/// Schedules the tile programs of `kernel` anew, with at most `tileRows` rows to a tile.
LogicalResult scheduleEpilogue(KernelOp kernel, const ProgramDims &dims, const Target &target,
                               Preferences preferences, int64_t tileRows, int64_t prefetch);

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_GEMM_GEMMTILING_H
