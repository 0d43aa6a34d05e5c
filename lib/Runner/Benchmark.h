// Timing of a program's entry points.

#ifndef TE_LIB_RUNNER_BENCHMARK_H
#define TE_LIB_RUNNER_BENCHMARK_H

#include "Schedule.h"

namespace mlir::te::runner {

/// Prints the time of each entry point and of a step. `backend` has run the schedule before.
llvm::Error benchmark(Backend &backend, const Schedule &schedule, bool record);

} // namespace mlir::te::runner

#endif // TE_LIB_RUNNER_BENCHMARK_H
