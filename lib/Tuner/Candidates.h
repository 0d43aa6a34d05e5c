// The settings that are worth a trial.

#ifndef TE_LIB_TUNER_CANDIDATES_H
#define TE_LIB_TUNER_CANDIDATES_H

#include "te/Driver/Tuning.h"

namespace mlir::te::tuner {

/// How a command runs its GEMM: "library", "alone" or "fused".
StringRef getGemmUse(const LaunchReport &launch);

/// For each problem, settings that each replace all that it has. Trial `i` takes the `i`th of every
/// problem that has as many; an empty one leaves the problem as it is.
using Candidates = std::map<std::string, std::vector<std::string>>;

/// Who runs each GEMM of `report`, in what tiles, and with or without its epilogue.
Candidates proposeGemms(const Report &report);

/// Changes of one setting each to `config`, from which `report` came. `algorithms` is as
/// StepTimer::listAlgorithms gives it.
Candidates proposeRefinements(const Report &report, const SettingsByKey &config,
                              ArrayRef<std::vector<std::string>> algorithms);

} // namespace mlir::te::tuner

#endif // TE_LIB_TUNER_CANDIDATES_H
