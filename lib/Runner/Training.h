// Plain SGD, to show that a program learns.

#ifndef TE_LIB_RUNNER_TRAINING_H
#define TE_LIB_RUNNER_TRAINING_H

#include "Inputs.h"

namespace mlir::te::runner {

/// Runs the steps, each on the mean squared distance of the outputs from a fixed random target,
/// and prints each loss. Returns the trained parameters.
llvm::Expected<interpreter::TensorMap> train(const Program &program, const Schedule &schedule,
                                             const Inputs &inputs, const RunOptions &options,
                                             Backend &backend);

} // namespace mlir::te::runner

#endif // TE_LIB_RUNNER_TRAINING_H
