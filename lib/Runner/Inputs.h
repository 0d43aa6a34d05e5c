// The tensors and live sizes that a run starts from.

#ifndef TE_LIB_RUNNER_INPUTS_H
#define TE_LIB_RUNNER_INPUTS_H

#include "Schedule.h"

namespace mlir::te::runner {

struct Inputs {
  interpreter::TensorMap tensors;
  LiveSizes sizes;
  /// The seeds of stochastic rounding, and under --data those of dropout.
  SmallVector<const ProgramTensor *> advancingSeeds;
};

/// What the files of --inputs and --weights hold for the program.
llvm::Expected<interpreter::TensorMap> readGivenTensors(const Program &program,
                                                        const RunOptions &options);

/// Checks `given`, settles the live sizes, and gives a value to every input of `schedule`.
llvm::Expected<Inputs> completeInputs(const Program &program, const Schedule &schedule,
                                      const RunOptions &options, interpreter::TensorMap given);

/// One of those seeds, with `step` added to its offset.
Tensor getAdvancedSeed(const Inputs &inputs, const ProgramTensor &seed, int64_t step);

/// Adds `step`, counted from 0, to the offsets of those seeds, so that steps draw apart.
llvm::Error advanceSeeds(const Inputs &inputs, int64_t step, Backend &backend);

} // namespace mlir::te::runner

#endif // TE_LIB_RUNNER_INPUTS_H
