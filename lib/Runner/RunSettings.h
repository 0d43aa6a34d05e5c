// All that decides the course of a training run, which a resumed run must have unchanged.

#ifndef TE_LIB_RUNNER_RUNSETTINGS_H
#define TE_LIB_RUNNER_RUNSETTINGS_H

#include "RunOptions.h"

namespace mlir::te::runner {

/// From a flag's name to its value. Files stand there by their contents, so they may move.
using RunSettings = std::map<std::string, std::string>;

llvm::Expected<RunSettings> getRunSettings(const Program &program, const RunOptions &options);

/// The first difference, such as "--seed 1, and this run has --seed 2".
std::optional<std::string> findDifference(const RunSettings &saved, const RunSettings &current);

/// The size and a hash of a file.
llvm::Expected<std::string> getFingerprint(StringRef path);

} // namespace mlir::te::runner

#endif // TE_LIB_RUNNER_RUNSETTINGS_H
