// The comparison of a device's results with the interpreter's.

#ifndef TE_LIB_RUNNER_CHECK_H
#define TE_LIB_RUNNER_CHECK_H

#include "Schedule.h"

namespace mlir::te::runner {

/// `value`, with an element for each code if `tensor` packs them in pairs.
Tensor unpack(const ProgramTensor &tensor, const Tensor &value);

/// |actual - expected| / |expected|. Infinities and NaNs must be in the same places. Of booleans,
/// the share that differ.
double getRelativeError(const Tensor &actual, const Tensor &expected);

/// Prints the relative error of each output, and fails if one exceeds its tolerance. Under the
/// default tolerances, so does an output whose slope or median error is off.
llvm::Error compareOutputs(const Schedule &schedule, const RunOptions &options,
                           const interpreter::TensorMap &actual,
                           const interpreter::TensorMap &expected);

} // namespace mlir::te::runner

#endif // TE_LIB_RUNNER_CHECK_H
