// The ops that are no tile programs, and become calls of routines of the device library.

#ifndef TE_LIB_KERNEL_ROUTINES_H
#define TE_LIB_KERNEL_ROUTINES_H

#include "CallBuilder.h"
#include "dialects/te/Shape.h"

namespace mlir::te::kernel {

/// Adds the routine of `op` to the kernel, if it is such an op.
bool addRoutine(Operation *op, const ProgramDims &dims, CallBuilder &call);

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_ROUTINES_H
