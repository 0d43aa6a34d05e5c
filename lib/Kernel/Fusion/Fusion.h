// Decides which tile ops share a kernel, and which values go through memory.

#ifndef TE_LIB_KERNEL_FUSION_FUSION_H
#define TE_LIB_KERNEL_FUSION_FUSION_H

#include "Histories.h"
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
  /// `block` has no dead ops and no composites.
  Fusion(Block &block, const Target &target);

  /// A group depends only on groups before it.
  ArrayRef<FusionGroup> getGroups() const { return groups; }
  bool isStored(Value value) const { return stored.contains(value); }
  Scope getScope(const FusionGroup &group) const;
  const Histories &getHistories() const { return histories; }

private:
  /// What a kernel would compute to have a value of an earlier wave, and what it would load.
  struct Cone {
    SetVector<Operation *> ops;
    DenseSet<Value> leaves;
    /// Leaves that are not stored yet, and have a few numbers for each row.
    DenseSet<Value> rowValues;
  };

  Operation *getFusableProducer(OpOperand &operand) const;
  bool staysInRegisters(OpOperand &operand) const;
  int64_t getEarliestWave(OpOperand &operand) const;
  void assignWave(Operation *op);
  StringRef whyIllegal(Operation *op, const std::optional<Partition> &partition) const;
  void formGroups(Block &block);
  void placeStoredRepeatables(Block &block);
  void reportDeclined() const;

  // Recomputation.cpp
  void findStoredValues(Block &block);
  void repeatOrStore(OpOperand &operand);
  bool followsLongReduction(Value value);
  std::optional<Cone> findCone(Value value);
  bool canRepeat(const Cone &cone, Operation *user);

  Target target;
  Histories histories;
  Partitioner partitioner;
  DenseMap<Operation *, int64_t> waves;
  /// For each run of records, by its last history, the latest wave among them so far.
  DenseMap<Value, int64_t> latestRecords;
  /// The longest chain of fused ops that ends in each.
  DenseMap<Operation *, int64_t> depths;
  /// Ops that load their operands because the chain would be too long.
  DenseSet<Operation *> chainStarts;
  DenseMap<Operation *, size_t> groupIndices;
  SmallVector<FusionGroup> groups;
  DenseSet<Value> stored;
  /// The ops that were put off by a wave, and why.
  SmallVector<std::pair<Operation *, StringRef>> obstacles;
};

/// Passes recurse along a chain of fused ops, and a thread has to hold its values.
constexpr int64_t kLongestChain = 64;

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_FUSION_FUSION_H
