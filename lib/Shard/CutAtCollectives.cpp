#include "dialects/te/EntryPoints.h"
#include "dialects/te/Ops.h"
#include "dialects/te/Ranks.h"
#include "te/Shard/Passes.h"
#include "te/Transforms/Segments.h"

namespace mlir::te {
#define GEN_PASS_DEF_CUTATCOLLECTIVESPASS
#include "te/Shard/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;

namespace {
struct CutAtCollectives : te::impl::CutAtCollectivesPassBase<CutAtCollectives> {
  void runOnOperation() override {
    if (failed(verifyProgram(getOperation())))
      return signalPassFailure();
    auto namesRanks = [](Operation *op) { return getRanks(op) != nullptr; };
    for (auto entry : llvm::to_vector(getOperation().getOps<func::FuncOp>())) {
      if (auto waits = entry.getOps<WaitOp>(); !waits.empty()) {
        (*waits.begin()).emitOpError("cannot be cut from the collective that it waits for");
        return signalPassFailure();
      }
      cutIntoSegments(entry, namesRanks, /*isolates=*/true);
    }
  }
};
} // namespace
