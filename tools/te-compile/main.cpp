#include "te/Driver/Flags.h"
#include "te/Driver/Outputs.h"
#include "te/Runner/CudaTimer.h"
#include "te/Support/ModelFiles.h"
#include "llvm/Support/Path.h"

using namespace mlir;
using namespace mlir::te;
namespace cl = llvm::cl;

namespace {

struct Arguments {
  cl::OptionCategory category{"Options"};
  cl::opt<std::string> input{cl::Positional, cl::Required, cl::cat(category),
                             cl::desc("<.mlir file, Hugging Face config.json or its folder>")};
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
                     cl::desc("Time the candidates on this GPU, and add the fastest to the file "
                              "of --tuning (default OUT.tuning.json)")};
  CompileFlags flags{category};
};

std::optional<std::string> ifGiven(const cl::opt<std::string> &flag) {
  return flag.getNumOccurrences() ? std::optional(flag.getValue()) : std::nullopt;
}

llvm::Error run(const Arguments &arguments) {
  llvm::Expected<CompileOptions> options = arguments.flags.getOptions();
  if (!options)
    return options.takeError();
  if (arguments.tune && options->tuning.empty()) {
    SmallString<128> path(arguments.output);
    llvm::sys::path::replace_extension(path, "tuning.json");
    options->tuning = path.str();
  }
  Outputs outputs{arguments.output, ifGiven(arguments.report), ifGiven(arguments.trace),
                  ifGiven(arguments.kernelTimes)};
  if (llvm::Error error = outputs.check({findProgramFile(arguments.input), options->tuning}))
    return error;
  std::unique_ptr<MLIRContext> context = createContext();
  auto module = loadSource(*context, arguments.input, *options);
  if (!module)
    return module.takeError();

  std::unique_ptr<KernelCompiler> nvrtc = createNvrtcCompiler();
  if (arguments.tune)
    if (llvm::Error error = tuner::tuneIntoFile(**module, *options, runner::createCudaTimer, *nvrtc,
                                                tuner::showProgress(llvm::errs()), llvm::outs()))
      return error;
  llvm::Expected<Compilation> compilation = compile(**module, *options, *nvrtc);
  if (!compilation)
    return compilation.takeError();
  if (llvm::Error error = outputs.write(*compilation))
    return error;
  compilation->report.printTable(llvm::outs());
  return llvm::Error::success();
}

} // namespace

int main(int argc, char **argv) {
  Arguments arguments;
  return runTool(argc, argv, "te-compile", "Compiles a transformer block or model ahead of time\n",
                 arguments.category, [&] { return run(arguments); });
}
