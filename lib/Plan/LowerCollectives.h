// The part of te-lower-to-plan for the ops that span ranks.

#ifndef TE_LIB_PLAN_LOWERCOLLECTIVES_H
#define TE_LIB_PLAN_LOWERCOLLECTIVES_H

#include "ChunkLayout.h"
#include "CopyKernel.h"
#include "EntryMemory.h"
#include "dialects/te/Ops.h"

namespace mlir::te {

/// A chunk that lies in its whole as it would alone is not moved: NCCL, kernels and GEMMs read and
/// write it there. Other chunks, and those that the caller must find in a tensor of their own, are
/// copied by a kernel.
class CollectiveLowering {
public:
  CollectiveLowering(OpBuilder &builder, EntryMemory &memory, SymbolTable &symbols,
                     const ProgramDims &dims, std::function<StringAttr(const Twine &)> makeLabel)
      : builder(builder), memory(memory), symbols(symbols), dims(dims),
        makeLabel(std::move(makeLabel)) {}

  static bool handles(Operation *op);

  /// Makes users of a te.wait use what it waits for, since events follow from the buffers. It comes
  /// before the memory is told of anything.
  static void bypassWaits(func::FuncOp function);

  /// Has the inputs of each te.assemble computed in their places. It comes before any buffer is
  /// asked for.
  void assembleInPlace(func::FuncOp function);

  LogicalResult lower(Operation *op);

private:
  /// One pair of buffers of a te_plan.collective.
  struct Transfer {
    Value source, target;
    int64_t bytes;
    int64_t shift = 0;
    /// 0 unless only the rows in use travel.
    int64_t rowBytes = 0;
  };

  /// What is left to do when a transfer has ended, or in place of one.
  struct Copies {
    SmallVector<Value> cleared;
    SmallVector<LineCopy> lines;
  };

  void lowerChunked(Operation *op, plan::Pattern pattern, Type whole);
  void lowerExchange(RingExchangeOp op);
  LogicalResult lowerChunk(ChunkOp op);
  void lowerAssemble(AssembleOp op);

  /// Gives `result` the scale or amax of `input`.
  void share(Value input, Value result, unsigned part, Copies &copies);
  Value stage(Value like, int64_t bytes);
  void emit(Operation *op, plan::Pattern pattern, ArrayRef<Transfer> transfers);
  void emit(Operation *op, const Copies &copies);

  OpBuilder &builder;
  EntryMemory &memory;
  SymbolTable &symbols;
  const ProgramDims &dims;
  std::function<StringAttr(const Twine &)> makeLabel;
  /// For each started collective, until its te.wait.
  DenseMap<Operation *, Copies> pending;
};

} // namespace mlir::te

#endif // TE_LIB_PLAN_LOWERCOLLECTIVES_H
