// Groups of ranks, the ops that span them, and how the tensors of a program are spread over them.

#ifndef TE_DIALECTS_TE_RANKS_H
#define TE_DIALECTS_TE_RANKS_H

#include "dialects/te/Shape.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/BuiltinOps.h"

namespace mlir::te {

/// On an entry value: a list of #te.split, the outermost first.
constexpr StringLiteral kShardingAttr = "te.sharding";

using Sharding = SmallVector<SplitAttr, 2>;

/// Whether every rank of a group must take part in `op`.
bool isCollective(Operation *op);

/// Whether `op` is a collective whose results have to be waited for.
bool isStarted(Operation *op);

/// The group that `op` names, or null.
RankGroupAttr getRanks(Operation *op);

/// This rank's number in a group, as a scalar.
Value createRank(ImplicitLocOpBuilder &builder, RankGroupAttr ranks);

/// A seed for this rank alone, from one that all ranks of a group share.
Value createOwnSeed(ImplicitLocOpBuilder &builder, Value seed, RankGroupAttr ranks);

/// The groups that the ops and entry values of a program name, at any level, in the order of their
/// names.
SmallVector<RankGroupAttr> getRankGroups(ModuleOp module);

/// The type of one of `count` chunks, and of the whole that so many chunks make.
Type getChunkType(Type whole, int64_t count);
Type getWholeType(Type chunk, int64_t count);

/// How the tensor of this name is split. Empty if each rank has all of it, or one of its own.
Sharding getSharding(ModuleOp module, StringRef name);

/// The shape of a tensor of which each rank holds a part of the shape `local`.
Shape getWholeShape(ArrayRef<Dim> local, ArrayRef<SplitAttr> sharding);

/// All ranks of a program: a grid with an axis for each group, numbered with the last one fastest.
class RankGrid {
public:
  explicit RankGrid(ModuleOp module) : groups(getRankGroups(module)) {}

  ArrayRef<RankGroupAttr> getGroups() const { return groups; }
  int64_t getSize() const;

  /// Where `worldRank` stands in its `group`.
  int64_t getRank(int64_t worldRank, RankGroupAttr group) const;

  /// The ranks of the grid that form a `group` with `worldRank`, in order.
  SmallVector<int64_t> getMembers(int64_t worldRank, RankGroupAttr group) const;

private:
  int64_t getStride(RankGroupAttr group) const;

  SmallVector<RankGroupAttr> groups;
};

/// Checks an entry value's te.sharding against its type.
LogicalResult verifySharding(function_ref<InFlightDiagnostic()> emitError, Attribute sharding,
                             Type type);

/// Checks that each name of a group has one size.
LogicalResult verifyRankGroups(ModuleOp module);

} // namespace mlir::te

#endif // TE_DIALECTS_TE_RANKS_H
