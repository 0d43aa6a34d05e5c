#include "JoinedStep.h"
#include "te/Transforms/Passes.h"

namespace mlir::te {
#define GEN_PASS_DEF_RECOMPUTEPASS
#include "te/Transforms/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;

namespace {
struct Recompute : te::impl::RecomputePassBase<Recompute> {
  void runOnOperation() override {
    if (failed(verifyProgram(getOperation())))
      return signalPassFailure();
    // Joining the step and splitting it under the other policy is all that there is to do.
    JoinedStep step(getOperation(), Saving::Minimal);
  }
};
} // namespace
