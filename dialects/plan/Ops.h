// The te_plan dialect.

#ifndef TE_DIALECTS_PLAN_OPS_H
#define TE_DIALECTS_PLAN_OPS_H

#include "dialects/kernel/Ops.h"
#include "llvm/ADT/MapVector.h"

#include "dialects/plan/Dialect.h.inc"
#include "dialects/plan/Enums.h.inc"

#define GET_TYPEDEF_CLASSES
#include "dialects/plan/Types.h.inc"

namespace mlir::te::plan {
class AttentionOp;
class AttentionGradOp;
} // namespace mlir::te::plan

#define GET_OP_CLASSES
#include "dialects/plan/Ops.h.inc"

namespace mlir::te::plan {

/// Of every buffer in an arena, in bytes.
constexpr int64_t kArenaAlignment = 256;

/// Whether `op` does something when the entry runs, as opposed to naming memory.
bool isCommand(Operation *op);

/// The buffer or piece that `value` is, or is a matrix or scales in.
Value getMemory(Value value);

/// The length of that, or 0 if it is neither.
int64_t getMemoryBytes(Value value);

/// The buffer in which `value` lies. The record flag has none.
BufferOp getBuffer(Value value);

struct Access {
  Value memory;
  bool writes;
};

SmallVector<Access> getAccesses(Operation *command);

/// The kernel that a verified launch runs.
kernel::KernelOp getKernel(LaunchOp launch, const SymbolTable &symbols);

/// How the commands of an entry, counted from 0, use one buffer.
struct BufferUse {
  int64_t first;
  /// The last that touches it, or may run beside one that does.
  int64_t last;
  /// Whether the first command needs what the buffer held before.
  bool readFirst = false;
  bool written = false;

  bool overlaps(const BufferUse &other) const { return first <= other.last && other.first <= last; }
};

/// The buffers that some command touches, in order of first use.
llvm::MapVector<BufferOp, BufferUse> getBufferUses(EntryOp entry);

/// The size of the saved or the workspace arena, from the buffers that are placed in it.
int64_t getArenaBytes(ModuleOp module, Space space);

} // namespace mlir::te::plan

#endif // TE_DIALECTS_PLAN_OPS_H
