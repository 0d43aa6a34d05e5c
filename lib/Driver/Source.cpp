// Reading a program, as MLIR or as a Hugging Face config.

#include "te/Driver/Compiler.h"

#include "mlir/Parser/Parser.h"
#include "te/Driver/Diagnostics.h"
#include "te/Driver/Registration.h"
#include "te/Import/HuggingFace.h"
#include "te/Support/Text.h"
#include "te/Transforms/Passes.h"
#include "llvm/Support/SourceMgr.h"

using namespace mlir;
using namespace mlir::te;

std::unique_ptr<MLIRContext> te::createContext() {
  DialectRegistry registry;
  registerDialects(registry);
  auto context = std::make_unique<MLIRContext>(registry, MLIRContext::Threading::DISABLED);
  context->loadAllAvailableDialects();
  context->printOpOnDiagnostic(false);
  return context;
}

bool te::isConfig(llvm::MemoryBufferRef source) {
  StringRef text = dropByteOrderMark(source.getBuffer()).ltrim();
  // "{-#" opens the metadata of an MLIR file.
  return source.getBufferIdentifier().ends_with(".json") ||
         (text.starts_with("{") && !text.starts_with("{-#"));
}

static OwningOpRef<ModuleOp> importConfig(MLIRContext &context, llvm::MemoryBufferRef source,
                                          const CompileOptions &options) {
  ImportOptions import;
  import.batch = options.batch.value_or(import.batch);
  import.seq = options.seq.value_or(import.seq);
  import.documents = options.documents;
  import.dropout = options.dropout;
  import.layer = options.layer;
  return importHuggingFaceConfig(source, import, &context);
}

static OwningOpRef<ModuleOp> parseMlir(MLIRContext &context, llvm::MemoryBufferRef source,
                                       const CompileOptions &options) {
  StringRef name = source.getBufferIdentifier();
  Location file = FileLineColLoc::get(&context, name, 0, 0);
  for (auto [flag, given] :
       {std::pair("batch", options.batch.has_value()), std::pair("seq", options.seq.has_value()),
        std::pair("documents", options.documents.has_value()),
        std::pair("dropout", options.dropout.has_value()),
        std::pair("layer", options.layer.has_value())}) {
    if (given) {
      emitError(file) << "--" << flag << " applies to a Hugging Face config, and this is MLIR";
      return nullptr;
    }
  }
  if (name.ends_with(".tem")) {
    emitError(file) << "this is compiled already; expected MLIR or a Hugging Face config";
    return nullptr;
  }
  StringRef text = dropByteOrderMark(source.getBuffer());
  if (llvm::Error error = checkIrText(text)) {
    emitError(file) << "this " << llvm::toString(std::move(error));
    return nullptr;
  }
  // The lexer needs a terminating NUL, which the copy has.
  llvm::SourceMgr sources;
  sources.AddNewSourceBuffer(llvm::MemoryBuffer::getMemBufferCopy(text, name), SMLoc());
  return parseSourceFile<ModuleOp>(sources, &context);
}

llvm::Expected<OwningOpRef<ModuleOp>>
te::parseSource(MLIRContext &context, llvm::MemoryBufferRef source, const CompileOptions &options) {
  DiagnosticCollector diagnostics(&context);
  OwningOpRef<ModuleOp> module = isConfig(source) ? importConfig(context, source, options)
                                                  : parseMlir(context, source, options);
  if (!module || failed(inlineCalls(*module)))
    return diagnostics.getError();
  return module;
}

llvm::Expected<OwningOpRef<ModuleOp>> te::loadSource(MLIRContext &context, StringRef path,
                                                     const CompileOptions &options) {
  auto file = readFile(path);
  if (!file)
    return file.takeError();
  return parseSource(context, **file, options);
}
