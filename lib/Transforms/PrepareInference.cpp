#include "lib/Transforms/Autodiff/Step.h"
#include "lib/Transforms/Quantize/Transfers.h"
#include "te/Support/Remarks.h"
#include "te/Transforms/EntryValues.h"
#include "te/Transforms/Passes.h"

namespace mlir::te {
#define GEN_PASS_DEF_PREPAREINFERENCEPASS
#include "te/Transforms/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;

static bool dropsElements(Operation &op) {
  if (auto attention = dyn_cast<AttentionOp>(op))
    return attention.getConfig().getDropoutRate() > 0;
  if (auto ring = dyn_cast<RingAttentionOp>(op))
    return ring.getConfig().getDropoutRate() > 0;
  auto dropout = dyn_cast<DropoutOp>(op);
  return dropout && !dropout.getRate().isZero();
}

namespace {
struct PrepareInference : te::impl::PrepareInferencePassBase<PrepareInference> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (failed(verifyJoinedProgram(module)))
      return signalPassFailure();
    splitStep(module);
    eraseFanOuts(module);
    if (Operation *backward = module.lookupSymbol(kBackwardEntry))
      backward->erase();
    auto forward = module.lookupSymbol<func::FuncOp>(kForwardEntry);
    if (!forward)
      return;
    pinEntryValueNames(forward);
    eraseSavedResults(forward);
    eraseDeadOps(forward);
    if (auto first = llvm::find_if(forward.front(), dropsElements); first != forward.front().end())
      emitRemark(first->getLoc(), RemarkKind::Other)
          << "dropout stays active in inference; set its rate to 0 to turn it off";
  }
};
} // namespace
