// Chooses the tiling of a GEMM on the mma.sync mainloop, and the schedules of its epilogue.

#ifndef TE_LIB_KERNEL_GEMM_MMASYNCTILING_H
#define TE_LIB_KERNEL_GEMM_MMASYNCTILING_H

#include "GemmRules.h"
#include "lib/Kernel/Schedule/Schedule.h"

namespace mlir::te::kernel {

/// Whether that mainloop multiplies codes as FP16, since only tcgen05 takes them on this target.
bool widensCodes(const Target &target);

/// A copy of a kernel with such a mainloop and no schedules, with a tiling that `choice` allows
/// and with schedules. Null if none fits.
OwningOpRef<KernelOp> tileForMmaSync(KernelOp kernel, const ProgramDims &dims, const Target &target,
                                     const GemmChoice &choice, Preferences preferences);

/// Whether a tiled kernel is expected to be faster than its epilogue after the GEMM alone.
bool gainsFromFusing(KernelOp tiled);

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_GEMM_MMASYNCTILING_H
