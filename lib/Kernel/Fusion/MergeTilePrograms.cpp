#include "Outliner.h"

#include "mlir/Analysis/TopologicalSortUtils.h"

#include <map>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

template <class Load>
static bool share(TileProgramOp a, TileProgramOp b) {
  // A value for each row is worth sharing where it saves a second set of CTAs for those rows.
  bool haveSameSegments =
      a.getSegment() && a.getSegment() == b.getSegment() &&
      (!a.getOps<StorePerRowOp>().empty() || !b.getOps<StorePerRowOp>().empty());
  for (Load first : a.getOps<Load>())
    for (Load second : b.getOps<Load>())
      if (first.getType().variesByRow() && (first.getType().variesByColumn() || haveSameSegments) &&
          llvm::equal(first->getOperands(), second->getOperands()) &&
          first.getProperties() == second.getProperties())
        return true;
  return false;
}

/// Whether a tile program with groups would write the same if it also ran over the rows of no
/// group.
static bool canRunInGaps(TileProgramOp tileProgram) {
  return !tileProgram.getTable() || tileProgram.getGaps() ||
         llvm::all_of(*tileProgram.getBody(), [](Operation &op) {
           return isa<TransposedOp>(op) || isMemoryEffectFree(&op) || isGrouped(&op) ||
                  getGroupStride(&op) != 0;
         });
}

static bool haveCommonRows(TileProgramOp a, TileProgramOp b) {
  if (a.getRows() != b.getRows())
    return false;
  if (!a.getGroups() || (b.getGroups() && b.getGaps()))
    std::swap(a, b);
  if (!a.getGroups())
    return true;
  if (!b.getGroups())
    return canRunInGroups(b) && canRunInGaps(a);
  return a.getGroups() == b.getGroups() && a.getTable() == b.getTable() &&
         (!a.getGaps() || canRunInGaps(b));
}

static void mergeInto(TileProgramOp earlier, TileProgramOp later) {
  if (later.getSegment())
    earlier.setSegment(later.getSegment());
  auto takesAllRows = [](TileProgramOp tileProgram) {
    return !tileProgram.getGroups() || tileProgram.getGaps();
  };
  if (TileProgramOp grouped = later.getGroups() ? later : earlier; grouped.getGroups())
    earlier.setGrouping(int64_t(*grouped.getGroups()), grouped.getTable(),
                        takesAllRows(earlier) || takesAllRows(later));
  earlier.getBody()->getOperations().splice(earlier.getBody()->end(),
                                            later.getBody()->getOperations());
  later.erase();
}

static bool canMerge(TileProgramOp a, TileProgramOp b, const Target &target) {
  if (a.getColumns() != b.getColumns() || !haveCommonRows(a, b) ||
      !(share<LoadOp>(a, b) || share<LoadScalesOp>(a, b)))
    return false;
  std::optional<ScheduleConstraints> both =
      ScheduleConstraints::combine(ScheduleConstraints::of(a), ScheduleConstraints::of(b));
  constexpr int64_t kMostAccumulators = 16;
  return both && both->accumulators <= kMostAccumulators && both->whyIllegal(target).empty();
}

/// Whether any were merged.
static bool mergeIntoEarlier(Block *body, const Target &target) {
  SmallVector<TileProgramOp> kept;
  bool hasMerged = false;
  for (TileProgramOp later : llvm::make_early_inc_range(body->getOps<TileProgramOp>())) {
    auto *host = llvm::find_if(
        kept, [&](TileProgramOp earlier) { return canMerge(earlier, later, target); });
    hasMerged |= host != kept.end();
    if (host == kept.end())
      kept.push_back(later);
    else
      mergeInto(*host, later);
  }
  return hasMerged;
}

void kernel::mergeTilePrograms(Block *body, const Target &target) {
  while (mergeIntoEarlier(body, target))
    ;
}

void kernel::mergeRowReductions(TileProgramOp tileProgram) {
  DenseMap<Operation *, int64_t> depths = getReductionDepths(tileProgram);
  std::map<std::pair<int64_t, Reduction>, SmallVector<RowReduceOp>> batches;
  for (RowReduceOp op : tileProgram.getOps<RowReduceOp>())
    batches[{depths.at(op), op.getKind()}].push_back(op);
  for (auto &[key, batch] : batches) {
    if (batch.size() == 1)
      continue;
    SmallVector<Value> inputs, outputs;
    for (RowReduceOp op : batch) {
      llvm::append_range(inputs, op.getInputs());
      llvm::append_range(outputs, op.getOutputs());
    }
    OpBuilder builder(batch.front());
    auto joined = RowReduceOp::create(builder, batch.front().getLoc(), key.second, inputs);
    for (auto [output, result] : llvm::zip_equal(outputs, joined.getOutputs()))
      output.replaceAllUsesWith(result);
    llvm::for_each(batch, [](RowReduceOp op) { op.erase(); });
  }
  sortTopologically(tileProgram.getBody());
}
