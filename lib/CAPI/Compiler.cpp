#include "te-c/compiler.h"
#include "te/Driver/Compiler.h"

using namespace mlir;
using namespace mlir::te;

struct te_compilation {
  std::optional<std::string> error;
  std::string artifact;
  std::string report;
};

namespace {

llvm::Expected<CompileOptions> readOptions(const char *const *options, size_t count) {
  SmallVector<StringRef> words;
  for (size_t index = 0; index < count; ++index) {
    if (!options || !options[index])
      return llvm::createStringError("option " + Twine(index) + " is NULL");
    words.push_back(options[index]);
  }
  return parseOptions(words);
}

llvm::Expected<Compilation> compileText(const char *source, const char *name,
                                        const char *const *words, size_t wordCount) {
  if (!source)
    return llvm::createStringError("source is NULL");
  llvm::Expected<CompileOptions> options = readOptions(words, wordCount);
  if (!options)
    return options.takeError();
  const std::unique_ptr<MLIRContext> context = createContext();
  llvm::Expected<OwningOpRef<ModuleOp>> module =
      parseSource(*context, llvm::MemoryBufferRef(source, name ? name : "<source>"), *options);
  if (!module)
    return module.takeError();
  return compile(**module, *options);
}

bool hasResult(const te_compilation *compilation) { return compilation && !compilation->error; }

} // namespace

te_compilation *te_compile(const char *source, const char *name, const char *const *options,
                           size_t num_options) {
  auto outcome = std::make_unique<te_compilation>();
  if (llvm::Expected<Compilation> result = compileText(source, name, options, num_options)) {
    outcome->artifact = std::move(result->artifact);
    llvm::raw_string_ostream report(outcome->report);
    result->report.printJson(report);
  } else {
    outcome->error = llvm::toString(result.takeError());
  }
  return outcome.release();
}

const char *te_compilation_error(const te_compilation *compilation) {
  if (!compilation)
    return "compilation is NULL";
  return compilation->error ? compilation->error->c_str() : nullptr;
}

const void *te_compilation_artifact(const te_compilation *compilation) {
  return hasResult(compilation) ? compilation->artifact.data() : nullptr;
}

size_t te_compilation_artifact_size(const te_compilation *compilation) {
  return hasResult(compilation) ? compilation->artifact.size() : 0;
}

const char *te_compilation_report(const te_compilation *compilation) {
  return hasResult(compilation) ? compilation->report.c_str() : nullptr;
}

void te_compilation_destroy(te_compilation *compilation) { delete compilation; }
