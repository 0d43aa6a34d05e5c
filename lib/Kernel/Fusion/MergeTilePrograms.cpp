#include "Outliner.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

template <class Load>
static bool share(TileProgramOp a, TileProgramOp b) {
  for (Load first : a.getOps<Load>())
    for (Load second : b.getOps<Load>())
      if (first.getType().getVariation() == Variation::Full &&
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
  return both && both->whyIllegal(target).empty();
}

static bool mergeTwoTilePrograms(Block *body, const Target &target) {
  SmallVector<TileProgramOp> tilePrograms = llvm::to_vector(body->getOps<TileProgramOp>());
  for (auto [index, later] : llvm::enumerate(tilePrograms)) {
    for (TileProgramOp earlier : ArrayRef(tilePrograms).take_front(index)) {
      if (!canMerge(earlier, later, target))
        continue;
      mergeInto(earlier, later);
      return true;
    }
  }
  return false;
}

void kernel::mergeTilePrograms(Block *body, const Target &target) {
  while (mergeTwoTilePrograms(body, target))
    ;
}
