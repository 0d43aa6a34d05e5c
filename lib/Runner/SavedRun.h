// The checkpoints of a training run: what they hold, and how a run resumes from the last.

#ifndef TE_LIB_RUNNER_SAVEDRUN_H
#define TE_LIB_RUNNER_SAVEDRUN_H

#include "RunSettings.h"
#include "Schedule.h"
#include "StepFolders.h"

namespace mlir::te::runner {

/// How far a run has got. Skipped steps count.
struct Progress {
  int64_t steps = 0;
  /// Those that it has taken from --data.
  int64_t batches = 0;
};

/// In the metadata of a checkpoint's state: how many tokens of --data the run has taken.
constexpr StringLiteral kTokensReadKey = "tokens_read";

class SavedRun {
public:
  /// Fails, and changes no checkpoint, if --checkpoints has one that this run cannot go on from.
  static llvm::Expected<SavedRun> open(const Program &program, const RunOptions &options);

  /// That of the checkpoint that the run resumes from, if any.
  std::optional<Progress> getResumed() const { return resumed; }

  /// As readGivenTensors, with the tensors of that checkpoint in the place of those it replaces.
  llvm::Expected<interpreter::TensorMap> readGiven() const;

  llvm::Error save(Progress progress, int64_t batchTokens, const Schedule &schedule,
                   Backend &backend);

private:
  SavedRun(const Program &program, const RunOptions &options, RunSettings settings,
           StepFolders folders)
      : program(&program), options(&options), settings(std::move(settings)),
        folders(std::move(folders)) {}

  llvm::Expected<Progress> check(int64_t step) const;
  llvm::Error copyModelFiles(StringRef folder) const;

  const Program *program;
  const RunOptions *options;
  RunSettings settings;
  StepFolders folders;
  std::optional<Progress> resumed;
};

} // namespace mlir::te::runner

#endif // TE_LIB_RUNNER_SAVEDRUN_H
