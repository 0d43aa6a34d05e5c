// Programs that run on several ranks.

#ifndef TE_INTERPRETER_RANKS_H
#define TE_INTERPRETER_RANKS_H

#include "dialects/te/Ranks.h"
#include "te/Interpreter/Interpreter.h"

namespace mlir::te::interpreter {

/// What links one rank to those in other processes. Every collective is computed from a gather.
class Communicator {
public:
  virtual ~Communicator() = default;

  /// This rank's place in `group`.
  virtual llvm::Expected<int64_t> getRank(RankGroupAttr group) = 0;

  /// Fills `all` with the `own` bytes of each rank of `group`, in order.
  virtual llvm::Error allGather(RankGroupAttr group, ArrayRef<std::byte> own,
                                MutableArrayRef<std::byte> all) = 0;
};

/// Runs one entry point as one rank: takes its arguments from `memory`, and puts its results there.
llvm::Error interpret(func::FuncOp entry, const LiveSizes &sizes, bool record, Memory &memory,
                      Communicator &communicator);

/// Runs one entry point on all ranks of the program's RankGrid, an op at a time.
llvm::Error interpretRanks(func::FuncOp entry, const LiveSizes &sizes, bool record,
                           MutableArrayRef<Memory> ranks);

/// The part of `whole` that a rank holds. Its sizes must be those of getWholeShape.
Tensor takeShard(const Tensor &whole, ArrayRef<SplitAttr> sharding, const RankGrid &grid,
                 int64_t worldRank);

/// The whole, from the parts of all ranks of `grid`. Of ranks that hold the same part, the first
/// is read.
Tensor joinShards(ArrayRef<Tensor> shards, ArrayRef<SplitAttr> sharding, const RankGrid &grid);

} // namespace mlir::te::interpreter

#endif // TE_INTERPRETER_RANKS_H
