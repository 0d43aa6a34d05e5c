// A program's parameters as the files of a Hugging Face checkpoint have them.

#ifndef TE_LIB_RUNNER_CHECKPOINT_H
#define TE_LIB_RUNNER_CHECKPOINT_H

#include "Schedule.h"

namespace mlir::te::runner {

/// Adds every parameter to `given`, from the files of --weights.
llvm::Error readCheckpoint(const Program &program, const RunOptions &options,
                           interpreter::TensorMap &given);

/// Adds a parameter to `tensors` as transformers saves it, which is with each expert apart.
void addAsInCheckpoints(StringRef name, const Tensor &value, interpreter::TensorMap &tensors);

} // namespace mlir::te::runner

#endif // TE_LIB_RUNNER_CHECKPOINT_H
