// Finds the fastest choices for a program, by timing it.
//
// A trial is the whole program, in which every GEMM and kernel tries one of its candidates. Each is
// thus timed on real data, with the caches and clocks of a step, and a dozen trials serve them all.

#ifndef TE_TUNER_TUNER_H
#define TE_TUNER_TUNER_H

#include "te/Driver/Compiler.h"
#include "te/Driver/Tuning.h"

namespace mlir::te::tuner {

/// Hears that `done` of the `total` pieces of an activity are done. Calls never overlap.
using Progress = std::function<void(StringRef activity, size_t done, size_t total)>;

/// In seconds.
struct Timing {
  /// Of a step that nothing interrupts.
  double step = 0;
  /// For each launch of the report, including what timing it alone costs. Those of no step have 0.
  std::vector<double> launches;
};

/// A card, with data for one program.
class StepTimer {
public:
  virtual ~StepTimer() = default;

  virtual std::string getDeviceName() const = 0;

  /// For each launch of the report, the algorithms that cuBLASLt offers, its own choice first.
  virtual llvm::Expected<std::vector<std::vector<std::string>>>
  listAlgorithms(const Compilation &program) = 0;

  /// The programs take turns, at the bounds. `progress` hears how many of how many turns are done.
  virtual llvm::Expected<std::vector<Timing>> time(ArrayRef<const Compilation *> programs,
                                                   function_ref<void(size_t, size_t)> progress) = 0;
};

/// Problems that share a command in some trial, and so are chosen together.
struct Measurement {
  /// The stage of the search.
  std::string stage;
  /// For each of the problems. Empty settings are the defaults.
  SettingsByKey config;
  double seconds;
  /// What the problems took with the best choices of the stages before.
  double secondsBefore;
  bool chosen;
};

struct Outcome {
  std::string device;
  /// For every problem of the program. All are empty if the step did not gain.
  SettingsByKey config;
  std::vector<Measurement> measurements;
  /// The errors of the trials that did not compile.
  std::vector<std::string> failures;
  double defaultSeconds = 0;
  double tunedSeconds = 0;

  /// What was chosen, and what that gains.
  void printSummary(raw_ostream &os) const;
  void printMeasurementsJson(raw_ostream &os) const;
};

/// `module` has been through the training pipeline. Several threads use `kernelCompiler` at once.
llvm::Expected<Outcome> tune(ModuleOp module, const CompileOptions &options, StepTimer &timer,
                             KernelCompiler &kernelCompiler, const Progress &progress);

using CreateTimer =
    function_ref<llvm::Expected<std::unique_ptr<StepTimer>>(ModuleOp, StringRef target)>;

/// All of `te-compile --tune`: tunes `source`, and adds the outcome to the tuning file of
/// `options`. The summary goes to `os`.
llvm::Error tuneIntoFile(ModuleOp source, const CompileOptions &options, CreateTimer createTimer,
                         KernelCompiler &kernelCompiler, const Progress &progress, raw_ostream &os);

/// Redraws one line on a terminal, and elsewhere prints a line for each activity.
Progress showProgress(raw_ostream &os);

} // namespace mlir::te::tuner

#endif // TE_TUNER_TUNER_H
