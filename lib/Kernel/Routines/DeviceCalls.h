// The ops that are no tile programs, and become calls of routines of the device library.

#ifndef TE_LIB_KERNEL_ROUTINES_DEVICECALLS_H
#define TE_LIB_KERNEL_ROUTINES_DEVICECALLS_H

#include "dialects/te/Shape.h"
#include "lib/Kernel/CallBuilder.h"

namespace mlir::te::kernel {

/// Adds the device call of `op` to the kernel, if it is such an op.
bool addDeviceCall(Operation *op, const ProgramDims &dims, CallBuilder &call);

/// Adds a device call that writes the inverse of the permutation `rows`, as a result that stands
/// for it.
void addInversion(Value rows, const ProgramDims &dims, CallBuilder &call);

/// Adds a device call that copies one buffer to another. No tile holds the 64 bits of a seed.
void addCopyOfSeed(Value source, Value target, Type type, const ProgramDims &dims,
                   CallBuilder &call);

/// The partial sums of a tile program with a table: `rowTilesPerGroupTile` rows of `columns` for
/// each of its tiles.
struct GroupSums {
  Value partials, table, result;
  int64_t rowTilesPerGroupTile, columns, offset, groupStride;
};

/// Adds a device call that adds up each group's rows.
void addGroupFold(const GroupSums &sums, const ProgramDims &dims, CallBuilder &call);

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_ROUTINES_DEVICECALLS_H
