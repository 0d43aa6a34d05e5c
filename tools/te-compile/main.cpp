#include "te/Driver/Compiler.h"
#include "te/Driver/Flags.h"
#include "te/Driver/Timeline.h"
#include "te/Runner/CudaTimer.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/WithColor.h"

using namespace mlir;
using namespace mlir::te;
namespace cl = llvm::cl;

namespace {

struct Arguments {
  cl::OptionCategory category{"Options"};
  cl::opt<std::string> input{cl::Positional, cl::Required, cl::cat(category),
                             cl::desc("<.mlir file or Hugging Face config.json>")};
  cl::opt<std::string> output{"o", cl::Required, cl::cat(category), cl::value_desc("OUT.tem"),
                              cl::desc("The artifact to write")};
  cl::opt<std::string> report{"report", cl::cat(category), cl::value_desc("FILE.json"),
                              cl::desc("Also write the report as JSON")};
  cl::opt<std::string> trace{"trace", cl::cat(category), cl::value_desc("FILE.json"),
                             cl::desc("Write a modelled timeline of a step, for Perfetto")};
  cl::opt<std::string> kernelTimes{
      "kernel-times", cl::cat(category), cl::value_desc("FILE.json"),
      cl::desc("Measured times for that timeline, in place of estimates")};
  cl::opt<bool> tune{"tune", cl::cat(category),
                     cl::desc("Time the candidates on this GPU, and write the fastest to the file "
                              "of --tuning (default OUT.tuning.json)")};
  CompileFlags flags{category};
};

/// Finds what is wrong with the outputs before any is written.
llvm::Error checkOutputs(const Arguments &arguments, StringRef tuning) {
  StringRef input = arguments.input, output = arguments.output;
  if (llvm::Error error = checkOutputFile(output, {input, tuning, arguments.kernelTimes}))
    return error;
  if (llvm::Error error = arguments.tune ? checkOutputFile(tuning, input) : llvm::Error::success())
    return error;
  SmallVector<StringRef> taken = {input, output, tuning, arguments.kernelTimes};
  for (const cl::opt<std::string> *file : {&arguments.report, &arguments.trace}) {
    if (llvm::Error error =
            file->getNumOccurrences() ? checkOutputFile(*file, taken) : llvm::Error::success())
      return error;
    taken.push_back(*file);
  }
  return llvm::Error::success();
}

llvm::Error readKernelTimes(const Arguments &arguments, Report &report) {
  const std::string &path = arguments.kernelTimes;
  if (!arguments.kernelTimes.getNumOccurrences())
    return llvm::Error::success();
  if (arguments.trace.empty() && !report.hasCollectives())
    return llvm::createStringError("--kernel-times has no effect without --trace or collectives");
  auto file = llvm::MemoryBuffer::getFile(path);
  if (!file)
    return llvm::createStringError("cannot read " + path + ": " + file.getError().message());
  if (llvm::Error error = setKernelTimes(report, (*file)->getBuffer()))
    return llvm::createStringError(path + ": " + llvm::toString(std::move(error)));
  return llvm::Error::success();
}

/// Does nothing without a `path`.
llvm::Error printToFile(StringRef path, function_ref<void(raw_ostream &)> print) {
  if (path.empty())
    return llvm::Error::success();
  std::string text;
  llvm::raw_string_ostream stream(text);
  print(stream);
  return writeFile(path, text);
}

llvm::Error dumpMeasurements(const tuner::Outcome &outcome, const std::string &folder) {
  if (std::error_code error = llvm::sys::fs::create_directories(folder))
    return llvm::createStringError("cannot create " + folder + ": " + error.message());
  return printToFile(folder + "/candidates.json",
                     [&](raw_ostream &os) { outcome.printMeasurementsJson(os); });
}

/// Writes the tuning file of `options`.
llvm::Error tune(ModuleOp source, const CompileOptions &options) {
  OwningOpRef<ModuleOp> module = source.clone();
  if (llvm::Error error = runTrainingPipeline(*module, options))
    return error;
  auto timer = runner::createCudaTimer(*module, options.target);
  if (!timer)
    return timer.takeError();
  llvm::Expected<tuner::Outcome> outcome = tuner::tune(
      *module, options, **timer, *createNvrtcCompiler(), tuner::showProgress(llvm::errs()));
  if (!outcome)
    return outcome.takeError();
  if (llvm::Error error = writeFile(options.tuning, outcome->tuning.toJson()))
    return error;
  outcome->printSummary(llvm::outs());
  llvm::outs() << "wrote " << options.tuning << ", for --tuning\n\n";
  return options.dumpDir.empty() ? llvm::Error::success()
                                 : dumpMeasurements(*outcome, options.dumpDir);
}

llvm::Error run(const Arguments &arguments) {
  llvm::Expected<CompileOptions> options = arguments.flags.getOptions();
  if (!options)
    return options.takeError();
  if (arguments.tune && (!options->gemms.empty() || !options->schedule.empty()))
    return llvm::createStringError(
        "--tune cannot go with --gemms or --schedule, whose choices it makes");
  if (arguments.tune && options->tuning.empty()) {
    SmallString<128> path(arguments.output);
    llvm::sys::path::replace_extension(path, "tuning.json");
    options->tuning = path.str();
  }
  if (llvm::Error error = checkOutputs(arguments, options->tuning))
    return error;
  std::unique_ptr<MLIRContext> context = createContext();
  auto module = loadSource(*context, arguments.input, *options);
  if (!module)
    return module.takeError();
  if (llvm::Error error = arguments.tune ? tune(**module, *options) : llvm::Error::success())
    return error;
  llvm::Expected<Compilation> compilation = compile(**module, *options);
  if (!compilation)
    return compilation.takeError();
  Report &report = compilation->report;
  if (llvm::Error error = readKernelTimes(arguments, report))
    return error;

  // The artifact goes first, so that no report describes one that was not written.
  if (llvm::Error error = writeFile(arguments.output, compilation->artifact))
    return error;
  if (llvm::Error error =
          printToFile(arguments.report, [&](raw_ostream &os) { report.printJson(os); }))
    return error;
  if (llvm::Error error =
          printToFile(arguments.trace, [&](raw_ostream &os) { Timeline(report).printTrace(os); }))
    return error;
  report.printTable(llvm::outs());
  return llvm::Error::success();
}

} // namespace

int main(int argc, char **argv) {
  llvm::InitLLVM init(argc, argv);
  Arguments arguments;
  cl::SetVersionPrinter(printVersion);
  cl::HideUnrelatedOptions(arguments.category);
  cl::ParseCommandLineOptions(argc, argv, "Compiles a transformer block ahead of time\n");
  if (llvm::Error error = run(arguments)) {
    llvm::WithColor::error(llvm::errs(), "te-compile") << llvm::toString(std::move(error)) << "\n";
    return EXIT_FAILURE;
  }
  return EXIT_SUCCESS;
}
