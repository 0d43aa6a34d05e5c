// The training pipeline, and the check that ends it.

#include "dialects/te/Ops.h"
#include "dialects/te/Signature.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/Passes.h"
#include "te/Transforms/Passes.h"

namespace mlir::te {
#define GEN_PASS_DEF_CHECKLOWEREDPASS
#include "te/Transforms/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;

static LogicalResult checkLowered(Operation &op) {
  if (!isa_and_present<TEDialect>(op.getDialect()))
    return op.emitOpError() << "is not supported; an entry point holds only te ops";
  if (isa<DenseOp, GroupedDenseOp>(op))
    return op.emitOpError() << "was left behind; run te-lower-dense";
  auto gemm = dyn_cast<GemmOpInterface>(op);
  if (gemm && gemm.getRecipeAttr() && gemm.getRecipeAttr().getKind() != RecipeKind::Bf16)
    return op.emitOpError() << "was left behind with its recipe; run te-apply-recipe";
  return success();
}

static LogicalResult checkLowered(ModuleOp module) {
  if (failed(verifyProgram(module)))
    return failure();
  for (Operation &member : *module.getBody()) {
    auto entry = dyn_cast<func::FuncOp>(member);
    if (!entry)
      return member.emitOpError() << "is not supported; a program holds only its entry points";
    for (Operation &op : entry.front().without_terminator())
      if (failed(checkLowered(op)))
        return failure();
  }
  return success();
}

namespace {
struct CheckLowered : te::impl::CheckLoweredPassBase<CheckLowered> {
  void runOnOperation() override {
    if (failed(checkLowered(getOperation())))
      signalPassFailure();
    markAllAnalysesPreserved();
  }
};
} // namespace

void te::buildTrainingPipeline(OpPassManager &pm, const TrainingOptions &options) {
  auto addAndSimplify = [&](std::unique_ptr<Pass> pass) {
    pm.addPass(std::move(pass));
    pm.addPass(createCanonicalizerPass());
    pm.addPass(createCSEPass());
  };
  addAndSimplify(createLowerDensePass());
  addAndSimplify(options.inference ? createPrepareInferencePass()
                                   : createAutodiffPass({options.fp32Gradients}));
  addAndSimplify(createApplyRecipePass(
      {.recipe = options.recipe,
       .format = options.format.value_or(RecipeAttr::getDefaultFormat(options.recipe)),
       .margin = options.margin,
       .history = options.history,
       .algorithm = options.algorithm,
       .epsilon = options.epsilon,
       .powerOfTwo = options.powerOfTwo.value_or(RecipeAttr::getDefaultPowerOfTwo(options.recipe)),
       .squareWeights =
           options.squareWeights.value_or(RecipeAttr::getDefaultSquareWeights(options.recipe)),
       .hadamard = options.hadamard,
       .stochasticRounding = options.stochasticRounding,
       .keepBf16 = options.keepBf16,
       .rowQuantized = options.rowQuantized}));
  addAndSimplify(createFuseCastsPass());
  if (options.inference || options.reuseWeights)
    addAndSimplify(createHoistWeightsPass());
  if (options.saveMinimal)
    addAndSimplify(createRecomputePass());
  if (options.statistics)
    pm.addPass(createAddStatisticsPass());
  pm.addPass(createAddErrorFlagsPass());
  pm.addPass(createCheckLoweredPass());
}
