#include "ChunkPasses.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::cuda;
using namespace mlir::te::kernel;

static bool variesByColumn(Value value) {
  auto tile = dyn_cast<TileType>(value.getType());
  return tile && tile.variesByColumn();
}

/// Adds to the loop what its stores and reductions need there, and puts it in order.
static void complete(ChunkPass &pass) {
  SetVector<Operation *> needed(pass.inLoop.begin(), pass.inLoop.end());
  auto addProducers = [&](Operation *op) {
    for (Value operand : llvm::make_filter_range(op->getOperands(), variesByColumn))
      needed.insert(operand.getDefiningOp());
  };
  llvm::for_each(pass.reductions, addProducers);
  for (size_t next = 0; next < needed.size(); ++next)
    addProducers(needed[next]);
  pass.inLoop.assign(needed.begin(), needed.end());
  llvm::sort(pass.inLoop, [](Operation *a, Operation *b) { return a->isBeforeInBlock(b); });
}

SmallVector<ChunkPass, 0> cuda::planChunkPasses(TileProgramOp tileProgram) {
  DenseMap<Operation *, int64_t> depths = getReductionDepths(tileProgram);
  SmallVector<ChunkPass, 0> passes(*llvm::max_element(llvm::make_second_range(depths)) + 1);
  SmallVector<Operation *> stores;
  int64_t lastLoop = 0;
  for (Operation &op : *tileProgram.getBody()) {
    int64_t depth = depths.at(&op);
    if (auto reduce = dyn_cast<RowReduceOp>(op)) {
      passes[depth].reductions.push_back(reduce);
      lastLoop = std::max(lastLoop, depth);
    } else if (isa<StoreOp>(op) || (isa<StorePerRowOp>(op) && variesByColumn(op.getOperand(0)))) {
      stores.push_back(&op);
      lastLoop = std::max(lastLoop, depth);
    } else if (llvm::none_of(op.getResults(), variesByColumn)) {
      passes[depth].before.push_back(&op);
    }
  }
  passes[lastLoop].inLoop = stores;
  llvm::for_each(passes, complete);
  return passes;
}
