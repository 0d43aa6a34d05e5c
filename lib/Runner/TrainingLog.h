// The progress of a whole model's run: a line for the user, and one of JSON for --log.

#ifndef TE_LIB_RUNNER_TRAININGLOG_H
#define TE_LIB_RUNNER_TRAININGLOG_H

#include "mlir/Support/LLVM.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"

namespace mlir::te::runner {

struct StepRecord {
  struct Update {
    float gradientNorm, learningRate;
  };

  int64_t step;
  double loss;
  /// Those of this step, which took so many seconds.
  int64_t tokens;
  double seconds;
  std::optional<Update> update;
};

class TrainingLog {
public:
  /// With an empty `path` it only prints. A file is only ever appended to, and must be a log.
  static llvm::Expected<TrainingLog> open(StringRef path);

  /// A skipped step is printed even without `prints`.
  llvm::Error addStep(const StepRecord &record, bool prints);
  llvm::Error addValidation(int64_t step, double loss, int64_t tokens);

private:
  llvm::Error append(const std::string &text);

  std::string path;
  std::unique_ptr<llvm::raw_fd_ostream> file;
};

} // namespace mlir::te::runner

#endif // TE_LIB_RUNNER_TRAININGLOG_H
