// The rectangles of a computed matrix that each have one formula, and so can be one section.

#ifndef TE_LIB_KERNEL_PARTITION_H
#define TE_LIB_KERNEL_PARTITION_H

#include "TileOps.h"

#include <set>

namespace mlir::te::kernel {

struct Partition {
  struct Span {
    int64_t begin, end;
    /// The columns that are worked on together, or 0 if each stands alone.
    int64_t segment = 0;
  };

  /// In order, covering all columns.
  SmallVector<Span> spans;
  /// The rows, other than the first, at which a new rectangle starts.
  std::set<int64_t> rowCuts;
};

/// Says whether an operand is computed in the same kernel, rather than loaded.
using IsFused = function_ref<bool(OpOperand &)>;

/// Finds the partition of an op's result, or of the input that it reduces or quantizes.
class Partitioner {
public:
  /// There is none if fusing would cut a segment, or split a sum between sections.
  std::optional<Partition> of(Operation *op, IsFused isFused);

private:
  std::optional<Partition> derive(Operation *op, IsFused isFused);

  DenseMap<Operation *, Partition> known;
};

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_PARTITION_H
