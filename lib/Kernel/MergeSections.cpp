#include "Outliner.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

static bool shareALoad(SectionOp a, SectionOp b) {
  for (LoadOp first : a.getOps<LoadOp>())
    for (LoadOp second : b.getOps<LoadOp>())
      if (first.getType().getVariation() == Variation::Full &&
          first.getBuffer() == second.getBuffer() &&
          first.getProperties() == second.getProperties())
        return true;
  return false;
}

static bool canMerge(SectionOp a, SectionOp b, const Target &target) {
  if (a.getRows() != b.getRows() || a.getColumns() != b.getColumns() || !shareALoad(a, b))
    return false;
  std::optional<Demands> both = Demands::combine(Demands::of(a), Demands::of(b));
  return both && both->findObstacle(target).empty();
}

static bool mergeTwoSections(Block *body, const Target &target) {
  SmallVector<SectionOp> sections = llvm::to_vector(body->getOps<SectionOp>());
  for (auto [index, later] : llvm::enumerate(sections)) {
    for (SectionOp earlier : ArrayRef(sections).take_front(index)) {
      if (!canMerge(earlier, later, target))
        continue;
      if (later.getSegment())
        earlier.setSegment(later.getSegment());
      earlier.getBody()->getOperations().splice(earlier.getBody()->end(),
                                                later.getBody()->getOperations());
      later.erase();
      return true;
    }
  }
  return false;
}

void kernel::mergeSections(Block *body, const Target &target) {
  while (mergeTwoSections(body, target))
    ;
}
