// The flags of te-run that shape the training of a whole model on --data.

#ifndef TE_LIB_RUNNER_TRAININGOPTIONS_H
#define TE_LIB_RUNNER_TRAININGOPTIONS_H

#include "llvm/Support/CommandLine.h"
#include "llvm/Support/Error.h"

namespace mlir::te::runner {

enum class Decay : uint8_t { None, Linear, Cosine };

/// Steps count from 1. An interval of 0 means only after the last step.
struct TrainingOptions {
  int64_t microbatches = 1;

  int64_t warmupSteps = 0;
  Decay decay = Decay::None;
  /// By default the run's last step.
  std::optional<int64_t> decaySteps;
  double minLearningRate = 0;

  std::string validationData;
  int64_t validateEvery = 0;
  /// By default all of the file.
  std::optional<int64_t> validationBatches;

  std::string checkpoints;
  int64_t checkpointEvery = 0;
  /// By default all.
  std::optional<int64_t> keptCheckpoints;

  int64_t printEvery = 1;
  std::string log;
};

class TrainingFlags {
public:
  TrainingFlags();

  /// `data` and `rate` are the flags --data and --learning-rate, which these depend on.
  llvm::Expected<TrainingOptions> getOptions(const llvm::cl::Option &data,
                                             const llvm::cl::opt<float> &rate) const;

  llvm::cl::OptionCategory category{"Training options, for a whole model with --data"};

private:
  llvm::cl::opt<int64_t> microbatches, warmupSteps, decaySteps, validateEvery, validationBatches,
      checkpointEvery, keptCheckpoints, printEvery;
  llvm::cl::opt<double> minLearningRate;
  llvm::cl::opt<std::string> decay, validationData, checkpoints, log;
};

} // namespace mlir::te::runner

#endif // TE_LIB_RUNNER_TRAININGOPTIONS_H
