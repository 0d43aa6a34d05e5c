// Looks ahead from a GEMM, at the ops that would work on a rank's share of its columns.

#ifndef TE_LIB_SHARD_LOOKAHEAD_H
#define TE_LIB_SHARD_LOOKAHEAD_H

#include "Sharder.h"

namespace mlir::te::shard {

struct Lookahead {
  /// An op that needs whole rows, if there is one.
  Operation *obstacle = nullptr;
  /// Whether an op there cares about the order of the rows.
  bool needsOrder = false;
  /// The runs of columns that are each to be split, since ops or weights tell them apart.
  SmallVector<int64_t> parts;
};

Lookahead lookAhead(GemmOp gemm, const Sharder &sharder);

} // namespace mlir::te::shard

#endif // TE_LIB_SHARD_LOOKAHEAD_H
