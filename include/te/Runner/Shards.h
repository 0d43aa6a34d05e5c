// te-run takes and gives whole tensors. Each rank of a sharded program holds its shard of them.

#ifndef TE_RUNNER_SHARDS_H
#define TE_RUNNER_SHARDS_H

#include "te/Interpreter/Ranks.h"
#include "llvm/ADT/StringMap.h"

namespace mlir::te::runner {

/// A program that is not sharded has one rank, whose shards are the wholes.
class Shards {
public:
  explicit Shards(ModuleOp module);

  const RankGrid &getGrid() const { return grid; }
  int64_t getRanks() const { return grid.getSize(); }

  /// The program's tensors with the shapes of the wholes, or the reason why they have none.
  llvm::Expected<SmallVector<ProgramTensor>> getWholes(ModuleOp module) const;

  /// What a rank holds of one of those.
  const ProgramTensor &getLocal(const ProgramTensor &whole) const;

  interpreter::Tensor take(const ProgramTensor &whole, const interpreter::Tensor &value,
                           int64_t rank) const;

  /// From the shard of each rank. Counts are summed, amaxes take their maximum, and error flags
  /// their union. Any other tensor that is not split is that of rank 0.
  interpreter::Tensor join(const ProgramTensor &whole, ArrayRef<interpreter::Tensor> shards) const;

private:
  struct Split {
    ProgramTensor local;
    Sharding sharding;
  };

  RankGrid grid;
  llvm::StringMap<Split> splits;
};

} // namespace mlir::te::runner

#endif // TE_RUNNER_SHARDS_H
