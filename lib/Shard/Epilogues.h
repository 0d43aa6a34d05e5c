// What the GEMMs of an all-gather's ring can take as their epilogues.

#ifndef TE_LIB_SHARD_EPILOGUES_H
#define TE_LIB_SHARD_EPILOGUES_H

#include "dialects/te/Ops.h"

namespace mlir::te::shard {

/// Computes, chunk by chunk, the tensors and amaxes that elementwise ops make of `joined`. It
/// leaves dead ops behind.
void cutEpilogues(AssembleOp joined);

} // namespace mlir::te::shard

#endif // TE_LIB_SHARD_EPILOGUES_H
