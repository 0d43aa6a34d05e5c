// Recording commutes, so a run of te.record_amax ops whose histories in between nothing else sees
// may go in any order.

#ifndef TE_LIB_KERNEL_FUSION_HISTORIES_H
#define TE_LIB_KERNEL_FUSION_HISTORIES_H

#include "dialects/te/Ops.h"

namespace mlir::te::kernel {

/// The runs of one block.
class Histories {
public:
  struct Run {
    /// The history before the run, and the one after it.
    Value first, last;
    /// Whether a tile op reads the pending amaxes of `first`. In one kernel, the two would race.
    bool isRead;
  };

  explicit Histories(Block &block);

  const Run &getRun(RecordAmaxOp record) const { return runs[indices.at(record)]; }

  /// A run that starts from `history`, or null.
  const Run *findRunFrom(Value history) const {
    auto found = starts.find(history);
    return found == starts.end() ? nullptr : &runs[found->second];
  }

private:
  SmallVector<Run> runs;
  DenseMap<Operation *, size_t> indices;
  DenseMap<Value, size_t> starts;
};

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_FUSION_HISTORIES_H
