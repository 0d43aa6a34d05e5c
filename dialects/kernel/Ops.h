// The te_kernel dialect.

#ifndef TE_DIALECTS_KERNEL_OPS_H
#define TE_DIALECTS_KERNEL_OPS_H

#include "dialects/te/Storage.h"
#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/SymbolTable.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"
#include "llvm/ADT/SetVector.h"

#include "dialects/kernel/Dialect.h.inc"
#include "dialects/kernel/Enums.h.inc"

#define GET_ATTRDEF_CLASSES
#include "dialects/kernel/Attributes.h.inc"

#define GET_TYPEDEF_CLASSES
#include "dialects/kernel/Types.h.inc"

#define GET_OP_CLASSES
#include "dialects/kernel/Ops.h.inc"

namespace mlir::te::kernel {

/// The kernel arguments that stand for one input or result of a call.
SmallVector<Type, 2> getArgumentTypes(Type valueType);

/// The schedule that a primitive runs under: its tile program's, or in a transposed body one that
/// follows from that.
ScheduleAttr getSchedule(Operation *primitive);

/// Where each range of the product's columns that a tile program reads starts, in increasing order.
SmallVector<int64_t, 2> getAccumulatorColumns(TileProgramOp tileProgram);

/// The most tiles that a table lists: those of its groups, and with `gaps` those between them too.
AffineExpr getMostTiles(AffineExpr rows, int64_t groups, bool gaps);

/// Whether a primitive counts rows as grouped codes are stored.
bool isGrouped(Operation *primitive);

/// 0 unless the primitive's offset depends on the group.
int64_t getGroupStride(Operation *primitive);

/// Whether a tile program without groups would do the same with any groups and `gaps`.
bool canRunInGroups(TileProgramOp tileProgram);

/// C5 and C6 of te_kernel.tile_program.
LogicalResult verifyGroups(TileProgramOp tileProgram);

/// Whether a primitive works if threads hold only a chunk of each segment at a time.
bool canRunInChunks(Operation *primitive);

/// For each primitive of a tile program, the longest chain of row reductions that it waits for.
DenseMap<Operation *, int64_t> getReductionDepths(TileProgramOp tileProgram);

/// How a load reaches registers; each is a function or reader of the device library.
enum class LoadMethod : uint8_t { Once, Mapped, Direct, Async, Transposed };
LoadMethod getLoadMethod(LoadOp load);

/// The shared memory that one scheduled primitive needs, apart from any in its body: a multiple of
/// 16 bytes. The primitives of a tile program take theirs one after another.
int64_t getSharedBytes(Operation *primitive);

} // namespace mlir::te::kernel

#endif // TE_DIALECTS_KERNEL_OPS_H
