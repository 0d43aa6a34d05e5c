// The steps of a whole model under --learning-rate or --data.

#ifndef TE_LIB_RUNNER_MODELSTEPS_H
#define TE_LIB_RUNNER_MODELSTEPS_H

#include "Batches.h"
#include "Inputs.h"
#include "SavedRun.h"
#include "TrainingLog.h"

namespace mlir::te::runner {

class ModelSteps {
public:
  /// `saved` is null without --checkpoints.
  ModelSteps(const WholeModel &model, const Schedule &schedule, const Inputs &inputs,
             const RunOptions &options, SavedRun *saved)
      : model(model), schedule(schedule), inputs(inputs), options(options),
        training(options.training), saved(saved) {}

  /// Opens and checks all files, which comes before the slow work of compiling for a device.
  llvm::Error prepare(const Program &program);

  /// Returns the outputs of the last step, or without --outputs only those that te-run reports.
  llvm::Expected<interpreter::TensorMap> run(Backend &backend);

private:
  int64_t getBatchTokens() const;
  /// Those that have been taken after so many steps.
  int64_t countBatches(int64_t steps) const;
  llvm::Expected<int64_t> findFirstBatch() const;
  llvm::Error findRange();
  llvm::Error openValidation(const Program &program);

  bool updates() const;
  /// Steps count from 1.
  bool isDue(int64_t step, int64_t interval) const;
  float getRate(int64_t step) const;
  std::vector<Command> getCommands(int64_t step) const;
  llvm::Error reportStep(int64_t step, Submission &submission);
  llvm::Error validate(int64_t step, Backend &backend);

  WholeModel model;
  const Schedule &schedule;
  const Inputs &inputs;
  const RunOptions &options;
  const TrainingOptions &training;
  SavedRun *saved;

  Progress start;
  int64_t lastStep = 0;
  std::optional<Batches> batches, validation;
  /// Without it, a validation runs the forward pass of training.
  bool hasEvaluation = false;
  TrainingLog log;
};

} // namespace mlir::te::runner

#endif // TE_LIB_RUNNER_MODELSTEPS_H
