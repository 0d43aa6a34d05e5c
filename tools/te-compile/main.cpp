#include "te/Driver/Compiler.h"
#include "te/Driver/Flags.h"
#include "llvm/Support/InitLLVM.h"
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
  CompileFlags flags{category};
};

/// Finds what is wrong with the outputs before either is written.
llvm::Error checkOutputs(const Arguments &arguments) {
  StringRef input = arguments.input, output = arguments.output;
  if (llvm::Error error = checkOutputFile(output, input))
    return error;
  return arguments.report.getNumOccurrences() ? checkOutputFile(arguments.report, {input, output})
                                              : llvm::Error::success();
}

llvm::Error run(const Arguments &arguments) {
  llvm::Expected<CompileOptions> options = arguments.flags.getOptions();
  if (!options)
    return options.takeError();
  if (llvm::Error error = checkOutputs(arguments))
    return error;
  std::unique_ptr<MLIRContext> context = createContext();
  auto module = loadSource(*context, arguments.input, *options);
  if (!module)
    return module.takeError();
  llvm::Expected<Compilation> compilation = compile(**module, *options);
  if (!compilation)
    return compilation.takeError();

  // The artifact goes first, so that no report describes one that was not written.
  if (llvm::Error error = writeFile(arguments.output, compilation->artifact))
    return error;
  if (!arguments.report.empty()) {
    std::string json;
    llvm::raw_string_ostream stream(json);
    compilation->report.printJson(stream);
    if (llvm::Error error = writeFile(arguments.report, json))
      return error;
  }
  compilation->report.printTable(llvm::outs());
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
