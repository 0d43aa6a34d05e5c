#include "dialects/te/Ops.h"
#include "mlir/Transforms/DialectConversion.h"
#include "te/Transforms/Passes.h"

namespace mlir::te {
#define GEN_PASS_DEF_DECOMPOSEPASS
#include "te/Transforms/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;

namespace {

struct DecomposeComposite : OpInterfaceConversionPattern<CompositeOpInterface> {
  using OpInterfaceConversionPattern::OpInterfaceConversionPattern;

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
