// The rectangles of a computed matrix that each have one formula, and so can be one tile program.

#ifndef TE_LIB_KERNEL_FUSION_PARTITION_H
#define TE_LIB_KERNEL_FUSION_PARTITION_H

#include "TileOps.h"

#include <set>

namespace mlir::te::kernel {

struct Partition {
  struct Span {
    int64_t begin, end;
    /// The columns that are worked on together, or 0 if each stands alone.
    int64_t segment = 0;
    bool sumsSegments = false;
  };

  /// In order, covering all columns.
  SmallVector<Span> spans;
  /// The rows, other than the first, at which a new rectangle starts.
  std::set<int64_t> rowCuts;
  RowGroups groups;
  /// Whether it works on blocks of rows, or sums of them, that groups would cut.
  bool refusesGroups = false;
};

/// What one kernel computes, and what it loads.
struct Scope {
  std::function<bool(OpOperand &)> isFused;
  /// The stored row statistics that let it treat a norm as elementwise, if there are any.
  std::function<Value(NormOp)> getStatistics = [](NormOp) { return Value(); };
};

/// Finds the partition of an op's result, or of the input that it reduces or quantizes.
class Partitioner {
public:
  explicit Partitioner(Scope scope) : scope(std::move(scope)) {}

  /// There is none if fusing would cut a segment or a block, split a sum between tile programs, or
  /// mix different groups of rows.
  std::optional<Partition> of(Operation *op);

private:
  std::optional<Partition> ofOperand(OpOperand &operand);
  std::optional<Partition> derive(Operation *op, ArrayRef<Partition> inputs);

  Scope scope;
  DenseMap<Operation *, Partition> known;
};

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_FUSION_PARTITION_H
