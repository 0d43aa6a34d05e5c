#include "dialects/te/EntryPoints.h"
#include "dialects/te/Ops.h"
#include "te/Transforms/Passes.h"
#include "te/Transforms/Segments.h"

namespace mlir::te {
#define GEN_PASS_DEF_CUTATAMAXESPASS
#include "te/Transforms/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;

/// The caller reduces each amax over all ranks.
static void eraseAmaxReductions(func::FuncOp entry) {
  for (AllReduceOp reduce : llvm::make_early_inc_range(entry.getOps<AllReduceOp>())) {
    if (reduce.getKind() != Reduction::Max || reduce.getStart() ||
        !reduce.getInput().getDefiningOp<AmaxOp>())
      continue;
    reduce.replaceAllUsesWith(reduce.getInput());
    reduce.erase();
  }
}

namespace {
struct CutAtAmaxes : te::impl::CutAtAmaxesPassBase<CutAtAmaxes> {
  void runOnOperation() override {
    if (failed(verifyProgram(getOperation())))
      return signalPassFailure();
    for (auto entry : llvm::to_vector(getOperation().getOps<func::FuncOp>())) {
      if (auto records = entry.getOps<RecordAmaxOp>(); !records.empty()) {
        (*records.begin()).emitOpError("cannot be cut; delayed scaling waits for no amax");
        return signalPassFailure();
      }
      eraseAmaxReductions(entry);
      cutIntoSegments(entry, llvm::IsaPred<AmaxOp>, /*isolates=*/false);
    }
  }
};
} // namespace
