#include "te/Driver/Compiler.h"
#include "te/Driver/Flags.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/InitLLVM.h"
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
  CompileFlags flags{category};
};

bool isSameFile(StringRef lhs, StringRef rhs) {
  auto normalize = [](SmallString<128> path) {
    std::ignore = llvm::sys::fs::make_absolute(path);
    llvm::sys::path::remove_dots(path);
    return path;
  };
  if (llvm::sys::fs::exists(lhs))
    return llvm::sys::fs::is_regular_file(lhs) && llvm::sys::fs::equivalent(lhs, rhs);
  return normalize(lhs) == normalize(rhs);
}

/// Finds what is wrong with the outputs before either is written.
llvm::Error checkOutputs(const Arguments &arguments) {
  SmallVector<StringRef> earlier = {arguments.input};
  for (const cl::opt<std::string> *flag : {&arguments.output, &arguments.report}) {
    if (flag->getNumOccurrences() == 0)
      continue;
    StringRef path = *flag, folder = llvm::sys::path::parent_path(path);
    auto refuse = [&](const Twine &reason) {
      return llvm::createStringError("cannot write '" + path + "': " + reason);
    };
    if (path.empty() || path == "-" || llvm::sys::fs::is_directory(path))
      return refuse("expected the name of a file");
    if (!folder.empty() && !llvm::sys::fs::is_directory(folder))
      return refuse("there is no folder " + folder);
    if (llvm::any_of(earlier, [&](StringRef other) { return isSameFile(other, path); }))
      return refuse("the input, the artifact and the report must be different files");
    earlier.push_back(path);
  }
  return llvm::Error::success();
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

  if (!arguments.report.empty()) {
    std::string json;
    llvm::raw_string_ostream stream(json);
    compilation->report.printJson(stream);
    if (llvm::Error error = writeFile(arguments.report, json))
      return error;
  }
  if (llvm::Error error = writeFile(arguments.output, compilation->artifact))
    return error;
  compilation->report.printTable(llvm::outs());
  return llvm::Error::success();
}

} // namespace

int main(int argc, char **argv) {
  llvm::InitLLVM init(argc, argv);
  Arguments arguments;
  cl::HideUnrelatedOptions(arguments.category);
  cl::ParseCommandLineOptions(argc, argv, "Compiles a transformer block ahead of time\n");
  if (llvm::Error error = run(arguments)) {
    llvm::WithColor::error(llvm::errs(), "te-compile") << llvm::toString(std::move(error)) << "\n";
    return EXIT_FAILURE;
  }
  return EXIT_SUCCESS;
}
