#include "te/Tuner/Tuner.h"

using namespace mlir;
using namespace mlir::te;
using llvm::Error;

static Error dumpMeasurements(const tuner::Outcome &outcome, const std::string &folder) {
  if (Error error = createFolder(folder))
    return error;
  std::string text;
  llvm::raw_string_ostream os(text);
  outcome.printMeasurementsJson(os);
  return writeFile(folder + "/candidates.json", text);
}

Error tuner::tuneIntoFile(ModuleOp source, const CompileOptions &options, CreateTimer createTimer,
                          KernelCompiler &kernelCompiler, const Progress &progress,
                          raw_ostream &os) {
  if (!options.gemms.empty() || !options.schedule.empty())
    return llvm::createStringError(
        "--tune cannot go with --gemms or --schedule, whose choices it makes");
  if (Error error = checkOutputFile(options.tuning, {}))
    return error;
  if (Error error = TuningFile::readIfAny(options.tuning).takeError())
    return error;
  OwningOpRef<ModuleOp> module = source.clone();
  if (Error error = runTrainingPipeline(*module, options))
    return error;
  llvm::Expected<std::unique_ptr<StepTimer>> timer = createTimer(*module, options.target);
  if (!timer)
    return timer.takeError();
  llvm::Expected<Outcome> outcome = tune(*module, options, **timer, kernelCompiler, progress);
  if (!outcome)
    return outcome.takeError();

  // Another program may have been tuned into the file meanwhile.
  llvm::Expected<TuningFile> file = TuningFile::readIfAny(options.tuning);
  if (!file)
    return file.takeError();
  file->record(options.target, outcome->device, outcome->config);
  if (Error error = writeFile(options.tuning, file->toJson()))
    return error;
  outcome->printSummary(os);
  os << "wrote " << options.tuning << ", for --tuning\n\n";
  return options.dumpDir.empty() ? Error::success() : dumpMeasurements(*outcome, options.dumpDir);
}
