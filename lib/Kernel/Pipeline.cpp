#include "te/Kernel/Passes.h"

#include "mlir/Pass/PassManager.h"

using namespace mlir;

void te::buildKernelPipeline(OpPassManager &passes, const KernelOptions &options) {
  passes.addPass(createFormKernelsPass({options.target}));
  passes.addPass(createGenerateGemmsPass({options.target, options.gemms, options.schedule}));
  passes.addPass(createScheduleKernelsPass({options.target, options.schedule}));
  passes.addPass(createBatchKernelsPass());
  passes.addPass(createFormAttentionKernelsPass());
}
