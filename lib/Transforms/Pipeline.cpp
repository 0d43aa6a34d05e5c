#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/Passes.h"
#include "te/Transforms/Passes.h"

using namespace mlir;
using namespace mlir::te;

void te::buildTrainingPipeline(OpPassManager &pm, const TrainingOptions &options) {
  auto addAndSimplify = [&](std::unique_ptr<Pass> pass) {
    pm.addPass(std::move(pass));
    pm.addPass(createCanonicalizerPass());
    pm.addPass(createCSEPass());
  };
  addAndSimplify(createLowerDensePass());
  addAndSimplify(options.inference
                     ? createPrepareInferencePass()
                     : createAutodiffPass({options.fp32Gradients, options.accumulatedGradients}));
  addAndSimplify(createApplyRecipePass(options.recipe));
  addAndSimplify(createFuseCastsPass());
  if (options.inference || options.reuseWeights)
    addAndSimplify(createHoistWeightsPass());
  if (!options.inference)
    addAndSimplify(createSplitStepPass({options.saveMinimal, options.repeatProducts}));
  if (options.statistics)
    pm.addPass(createAddStatisticsPass());
  pm.addPass(createAddErrorFlagsPass());
  pm.addPass(createCheckLoweredPass());
}
