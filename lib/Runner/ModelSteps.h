// The steps of a whole model under --learning-rate or --data.

#ifndef TE_LIB_RUNNER_MODELSTEPS_H
#define TE_LIB_RUNNER_MODELSTEPS_H

#include "Inputs.h"
#include "WholeModel.h"

namespace mlir::te::runner {

/// Runs the steps, each on the next batch of --data if there is one, and prints each loss.
llvm::Error runModelSteps(const WholeModel &model, const Schedule &schedule, const Inputs &inputs,
                          const RunOptions &options, Backend &backend);

} // namespace mlir::te::runner

#endif // TE_LIB_RUNNER_MODELSTEPS_H
