// The loops of a tile program whose threads hold a chunk of each row at a time.

#ifndef TE_LIB_CUDA_CHUNKPASSES_H
#define TE_LIB_CUDA_CHUNKPASSES_H

#include "dialects/kernel/Ops.h"

namespace mlir::te::cuda {

/// One loop over the chunks. What varies by column is computed again in each loop that needs it.
struct ChunkPass {
  /// What is the same in all chunks, and was not known before the last loop ended.
  SmallVector<Operation *> before;
  SmallVector<Operation *> inLoop;
  SmallVector<kernel::RowReduceOp> reductions;
};

/// Rows are stored in the last loop, so that a store may overwrite what the loops load.
SmallVector<ChunkPass, 0> planChunkPasses(kernel::TileProgramOp tileProgram);

} // namespace mlir::te::cuda

#endif // TE_LIB_CUDA_CHUNKPASSES_H
