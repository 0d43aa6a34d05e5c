// The tuner's timer for a real GPU.

#ifndef TE_RUNNER_CUDATIMER_H
#define TE_RUNNER_CUDATIMER_H

#include "te/Tuner/Tuner.h"

namespace mlir::te::runner {

/// Draws data for `module` as te-run would. It has been through the training pipeline. Fails
/// unless there is a GPU on which `target` runs.
llvm::Expected<std::unique_ptr<tuner::StepTimer>> createCudaTimer(ModuleOp module,
                                                                  StringRef target);

} // namespace mlir::te::runner

#endif // TE_RUNNER_CUDATIMER_H
