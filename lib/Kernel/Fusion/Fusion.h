// Decides which tile ops share a kernel, and which values go through memory.

#ifndef TE_LIB_KERNEL_FUSION_FUSION_H
#define TE_LIB_KERNEL_FUSION_FUSION_H

#include "Partition.h"
#include "lib/Kernel/Schedule/ScheduleConstraints.h"
#include "llvm/ADT/SetVector.h"

namespace mlir::te::kernel {

/// The ops of one kernel.
struct FusionGroup {
  /// The kernel gives those of their results that are stored.
  SetVector<Operation *> members;
  /// Members of earlier groups that this one computes again.
  SetVector<Operation *> repeated;
};

/// Each op gets a wave: the number of times that its inputs have had to wait for a whole tensor,
/// from a library call or a reduction. Ops of one wave fuse if they touch a common matrix.
class Fusion {
public:
  /// `block` has no dead ops.
  Fusion(Block &block, const Target &target);

  /// A group depends only on groups before it.
  ArrayRef<FusionGroup> getGroups() const { return groups; }

  bool isStored(Value value) const { return stored.contains(value); }

  Scope getScope(const FusionGroup &group) const;

  /// Stands for the row statistics of a norm that a later group repeats: the inverse deviation,
  /// then any mean. It is null for other norms.
  Value getStatistics(NormOp norm) const;

private:
  void assignWave(Operation *op);
  int64_t getEarliestWave(OpOperand &operand) const;
  bool staysInRegisters(OpOperand &operand) const;
  StringRef whyIllegal(Operation *op, const std::optional<Partition> &partition) const;
  void reportDeclined() const;
  void formGroups(Block &block);
  void findStoredValues(Block &block);
  void repeatOrStore(Operation *cast);
  void placeStoredRepeatables(Block &block);

  Target target;
  Partitioner partitioner;
  DenseMap<Operation *, int64_t> waves;
  /// The longest chain of fused ops that ends in each.
  DenseMap<Operation *, int64_t> depths;
  DenseMap<Operation *, size_t> groupIndices;
  SmallVector<FusionGroup> groups;
  DenseSet<Value> stored;
  /// The ops that were put off by a wave, and why.
  SmallVector<std::pair<Operation *, StringRef>> declined;
  DenseMap<Operation *, OwningOpRef<UnrealizedConversionCastOp>> statistics;
};

/// Whether a cast works on the transposed matrix. Square blocks with FP32 scales need not, since
/// their columnwise codes and scales are the rowwise ones.
bool needsTransposedBody(Operation *op);

/// Recording commutes, so a run of te.record_amax ops whose histories in between nothing else sees
/// may go in any order. These give the history before such a run, and the one after it.
Value getFirstHistory(RecordAmaxOp record);
Value getLastHistory(RecordAmaxOp record);

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_FUSION_FUSION_H
