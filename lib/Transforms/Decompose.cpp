#include "te/Transforms/Decompose.h"

#include "mlir/Transforms/DialectConversion.h"
#include "te/Transforms/Passes.h"

namespace mlir::te {
#define GEN_PASS_DEF_DECOMPOSEPASS
#include "te/Transforms/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;

void te::decomposeIf(Block &block, function_ref<bool(Operation *)> shouldDecompose) {
  for (Operation *op = &block.front(); op;) {
    if (!shouldDecompose(op)) {
      op = op->getNextNode();
      continue;
    }
    Operation *before = op->getPrevNode();
    OpBuilder builder(op);
    op->replaceAllUsesWith(decompose(builder, cast<CompositeOpInterface>(op)));
    op->erase();
    op = before ? before->getNextNode() : &block.front();
  }
}

namespace {

struct DecomposeComposite : OpInterfaceConversionPattern<CompositeOpInterface> {
  using OpInterfaceConversionPattern::OpInterfaceConversionPattern;

  /// A decomposition may hold simpler composites.
  void initialize() { setHasBoundedRewriteRecursion(); }

  LogicalResult matchAndRewrite(CompositeOpInterface op, ArrayRef<Value>,
                                ConversionPatternRewriter &rewriter) const override {
    rewriter.replaceOp(op, decompose(rewriter, op));
    return success();
  }
};

struct Decompose : te::impl::DecomposePassBase<Decompose> {
  void runOnOperation() override {
    ConversionTarget target(getContext());
    target.markUnknownOpDynamicallyLegal(
        [](Operation *op) { return !isa<CompositeOpInterface>(op); });
    RewritePatternSet patterns(&getContext());
    patterns.add<DecomposeComposite>(&getContext());
    // Folding would drop the conversions that legalization has put in to copy a value.
    ConversionConfig config;
    config.foldingMode = DialectConversionFoldingMode::Never;
    config.allowPatternRollback = false;
    if (failed(applyFullConversion(getOperation(), target, std::move(patterns), config)))
      signalPassFailure();
  }
};

} // namespace
