#include "te/Driver/Compiler.h"
#include "te/Driver/Flags.h"
#include "te/Support/ModelFiles.h"

using namespace mlir;
using namespace mlir::te;
namespace cl = llvm::cl;

namespace {

enum class Translation : uint8_t { ImportConfig, EmitCuda };

struct Arguments {
  cl::OptionCategory category{"Options"};
  cl::opt<Translation> translation{
      cl::Required, cl::cat(category), cl::desc("The translation:"),
      cl::values(
          clEnumValN(Translation::ImportConfig, "import-hf-config",
                     "From a Hugging Face config.json to a block or model in the te dialect"),
          clEnumValN(Translation::EmitCuda, "emit-cuda", "From scheduled kernels to CUDA C++"))};
  cl::opt<std::string> input{cl::Positional, cl::init("-"), cl::cat(category),
                             cl::desc("<input file>")};
  cl::opt<std::string> output{"o", cl::init("-"), cl::cat(category), cl::value_desc("FILE"),
                              cl::desc("The file to write, instead of standard output")};
  CompileFlags flags{category, OptionGroup::Config};
};

llvm::Error printKernels(ModuleOp module, raw_ostream &os) {
  llvm::Expected<std::vector<KernelSource>> sources = emitKernels(module);
  if (!sources)
    return sources.takeError();
  if (sources->empty())
    return llvm::createStringError("the input has no kernels; run `te-opt --te-pipeline` on it");
  llvm::interleave(*sources, os, [&](const KernelSource &source) { os << source.text; }, "\n");
  return llvm::Error::success();
}

llvm::Error run(const Arguments &arguments) {
  llvm::Expected<CompileOptions> options = arguments.flags.getOptions();
  if (!options)
    return options.takeError();
  if (arguments.output != "-")
    if (llvm::Error error =
            checkOutputFile(arguments.output, StringRef(findProgramFile(arguments.input))))
      return error;
  auto file = readProgramFile(arguments.input);
  if (!file)
    return file.takeError();
  bool importing = arguments.translation == Translation::ImportConfig;
  if (importing != isConfig(**file))
    return llvm::createStringError((*file)->getBufferIdentifier() + ": expected " +
                                   (importing ? "a Hugging Face config" : "MLIR"));
  std::unique_ptr<MLIRContext> context = createContext();
  auto module = parseSource(*context, **file, *options);
  if (!module)
    return module.takeError();

  std::string text;
  llvm::raw_string_ostream stream(text);
  if (importing)
    stream << **module << "\n";
  else if (llvm::Error error = printKernels(**module, stream))
    return error;
  if (arguments.output != "-")
    return writeFile(arguments.output, text);
  llvm::outs() << text;
  return llvm::Error::success();
}

} // namespace

int main(int argc, char **argv) {
  Arguments arguments;
  return runTool(argc, argv, "te-translate", "Translates into and out of TE-MLIR's dialects\n",
                 arguments.category, [&] { return run(arguments); });
}
