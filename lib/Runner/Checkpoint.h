// Finds a program's parameters in the files of a Hugging Face checkpoint.

#ifndef TE_LIB_RUNNER_CHECKPOINT_H
#define TE_LIB_RUNNER_CHECKPOINT_H

#include "Schedule.h"

namespace mlir::te::runner {

/// Adds every parameter to `given`, from the files of --weights.
llvm::Error readCheckpoint(const Program &program, const RunOptions &options,
                           interpreter::TensorMap &given);

} // namespace mlir::te::runner

#endif // TE_LIB_RUNNER_CHECKPOINT_H
