// What te-run prints about the tensors of a run.

#ifndef TE_LIB_RUNNER_TABLES_H
#define TE_LIB_RUNNER_TABLES_H

#include "Schedule.h"

namespace mlir::te::runner {

/// The type, shape and size of each output that is not a statistic.
void printSummary(const Schedule &schedule, const interpreter::TensorMap &outputs);

/// A row for each cast that has statistics, if there is one, and a note if rows were dropped.
void printStatistics(const Schedule &schedule, const interpreter::TensorMap &outputs);

/// The relative error of each tensor of the first run in each other run.
void printComparison(ArrayRef<std::pair<RecipeKind, interpreter::TensorMap>> runs);

} // namespace mlir::te::runner

#endif // TE_LIB_RUNNER_TABLES_H
