// The rectangles of a computed matrix that each have one formula, and so can be one tile program.

#ifndef TE_LIB_KERNEL_FUSION_PARTITION_H
#define TE_LIB_KERNEL_FUSION_PARTITION_H

#include "TileOps.h"
#include "lib/Kernel/Schedule/ScheduleConstraints.h"

#include <set>

namespace mlir::te::kernel {

/// Columns are those of the tile programs.
struct Partition {
  struct Span {
    int64_t begin, end;
    /// The columns that are worked on together, or 0 if each stands alone.
    int64_t segment = 0;
    bool reducesRows = false;
  };

  /// In order, covering all columns.
  SmallVector<Span> spans;
  /// The rows, other than the first, at which a new rectangle starts.
  std::set<int64_t> rowCuts;
  RowGroups groups;
  /// Whether it works on blocks of rows, or sums of them, that groups would cut.
  bool refusesGroups = false;
  /// How many columns each element of the matrix stands for. What follows from a reduction along
  /// rows is computed by the tile program that reduces, and so is stretched over a segment.
  int64_t stretch = 1;
  /// Whether it is only maps of what is loaded, which can be computed at any stretch.
  bool isPointwise = true;
  /// As in ScheduleConstraints.
  bool canRunInChunks = true;
  HeldValues held;
};

/// Whether a kernel computes an operand, or else loads it.
using Scope = std::function<bool(OpOperand &)>;

/// Finds the partition of the matrix that an op goes over.
class Partitioner {
public:
  explicit Partitioner(Scope isFused) : isFused(std::move(isFused)) {}

  /// There is none if fusing would cut a segment or a block, split a reduction between tile
  /// programs, or mix different groups of rows.
  std::optional<Partition> of(Operation *op);

  /// For when the scope changes its answer for the operands of `op`.
  void forget(Operation *op) { known.erase(op); }

private:
  std::optional<Partition> ofOperand(OpOperand &operand);
  std::optional<Partition> ofMap(MapOp op);
  std::optional<Partition> derive(Operation *op);

  Scope isFused;
  DenseMap<Operation *, Partition> known;
};

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_FUSION_PARTITION_H
