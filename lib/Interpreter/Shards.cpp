// Between whole tensors and the parts that ranks hold.

#include "te/Interpreter/Ranks.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;

/// The runs of a rank's `length` elements along the axis of `split`.
static SmallVector<int64_t> getParts(SplitAttr split, int64_t length) {
  return split.getParts().empty() ? SmallVector<int64_t>{length}
                                  : llvm::to_vector(split.getParts());
}

Tensor interpreter::takeShard(const Tensor &whole, ArrayRef<SplitAttr> sharding,
                              const RankGrid &grid, int64_t worldRank) {
  Tensor shard = whole;
  for (SplitAttr split : sharding) {
    int64_t size = split.getRanks().getSize(), rank = grid.getRank(worldRank, split.getRanks());
    std::vector<Tensor> runs;
    int64_t offset = 0;
    for (int64_t part : getParts(split, shard.getShape()[split.getAxis()] / size)) {
      int64_t range = split.getRange(runs.size(), rank);
      runs.push_back(shard.slice(split.getAxis(), offset + range * part, part));
      offset += size * part;
    }
    shard = Tensor::concat(runs, split.getAxis());
  }
  return shard;
}

/// Joins what the ranks hold that differ from `worldRank` only in the groups of `sharding`.
static Tensor join(ArrayRef<Tensor> shards, ArrayRef<SplitAttr> sharding, const RankGrid &grid,
                   int64_t worldRank) {
  if (sharding.empty())
    return shards[worldRank];
  SplitAttr split = sharding.front();
  std::vector<Tensor> members, runs;
  for (int64_t member : grid.getMembers(worldRank, split.getRanks()))
    members.push_back(join(shards, sharding.drop_front(), grid, member));
  int64_t offset = 0;
  for (auto [index, part] :
       llvm::enumerate(getParts(split, members.front().getShape()[split.getAxis()]))) {
    // A mirror is its own inverse.
    for (int64_t range : llvm::seq(std::ssize(members)))
      runs.push_back(members[split.getRange(index, range)].slice(split.getAxis(), offset, part));
    offset += part;
  }
  return Tensor::concat(runs, split.getAxis());
}

Tensor interpreter::joinShards(ArrayRef<Tensor> shards, ArrayRef<SplitAttr> sharding,
                               const RankGrid &grid) {
  assert(std::ssize(shards) == grid.getSize());
  return join(shards, sharding, grid, /*worldRank=*/0);
}
