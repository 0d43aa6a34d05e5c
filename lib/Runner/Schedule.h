// Which entry points a run calls, and the tensors that they take and give.

#ifndef TE_LIB_RUNNER_SCHEDULE_H
#define TE_LIB_RUNNER_SCHEDULE_H

#include "RunOptions.h"
#include "llvm/ADT/SetVector.h"

namespace mlir::te::runner {

struct Schedule {
  /// Called once, before the steps.
  SmallVector<func::FuncOp> setup;
  SmallVector<func::FuncOp> step;

  /// The tensors that must have a value beforehand.
  SmallVector<const ProgramTensor *> inputs;
  /// The tensors that it writes, and the state that it reads.
  SmallVector<const ProgramTensor *> outputs;

  bool calls(StringRef entry) const;
  /// The names of the parameters that the step updates in place.
  SetVector<StringAttr> getUpdatedParameters() const;
};

/// Without `withBackward`, the default step leaves out the backward pass and the entry points that
/// take gradients. Weights are prepared first, unless `given` has prepared ones in the place of
/// their parameters; if the step updates those parameters and does not prepare them again, it
/// starts by doing so.
llvm::Expected<Schedule> makeSchedule(const Program &program, const RunOptions &options,
                                      const interpreter::TensorMap &given, bool withBackward);

llvm::Error runEntries(Backend &backend, ArrayRef<func::FuncOp> entries, bool record);

/// Adds them to `values`.
llvm::Error readTensors(Backend &backend, ArrayRef<const ProgramTensor *> tensors,
                        interpreter::TensorMap &values);

} // namespace mlir::te::runner

#endif // TE_LIB_RUNNER_SCHEDULE_H
