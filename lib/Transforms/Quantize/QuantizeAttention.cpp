#include "dialects/te/Ops.h"
#include "te/Transforms/Passes.h"

namespace mlir::te {
#define GEN_PASS_DEF_QUANTIZEATTENTIONPASS
#include "te/Transforms/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;

static LogicalResult quantize(AttentionOp op) {
  if (!op.getQuantized() &&
      !llvm::all_of(op.getLogSumExp().getUsers(), llvm::IsaPred<AttentionGradOp>))
    return op.emitOpError("cannot be quantized, since that would change its log_sum_exp");
  op.setQuantized(true);
  return op.verify();
}

namespace {
struct QuantizeAttention : te::impl::QuantizeAttentionPassBase<QuantizeAttention> {
  void runOnOperation() override {
    bool hasAttention = false;
    WalkResult result = getOperation().walk([&](Operation *op) -> WalkResult {
      hasAttention |= isa<AttentionOp, AttentionGradOp, RingAttentionOp>(op);
      if (isa<RingAttentionOp>(op))
        return op->emitOpError("cannot be quantized, since its steps merge by their log_sum_exp");
      if (auto backward = dyn_cast<AttentionGradOp>(op))
        backward.setQuantized(true);
      auto forward = dyn_cast<AttentionOp>(op);
      return forward ? quantize(forward) : success();
    });
    if (!hasAttention)
      emitError(getOperation().getLoc(), "the program has no attention to quantize");
    if (!hasAttention || result.wasInterrupted())
      signalPassFailure();
  }
};
} // namespace
