// Reading a program, as MLIR or as a Hugging Face config.

#include "te/Driver/Compiler.h"

#include "mlir/Parser/Parser.h"
#include "te/Driver/Diagnostics.h"
#include "te/Driver/Registration.h"
#include "te/Import/HuggingFace.h"
#include "te/Support/ModelFiles.h"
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

/// What is wrong with the flags that go with --whole-model, if anything.
static std::optional<std::string> findModelObjection(const CompileOptions &options) {
  using Flags = std::initializer_list<std::pair<StringRef, bool>>;
  for (auto [flag, given] : Flags{{"adam-beta1", options.adamBeta1.has_value()},
                                  {"adam-beta2", options.adamBeta2.has_value()},
                                  {"adam-epsilon", options.adamEpsilon.has_value()},
                                  {"weight-decay", options.weightDecay.has_value()},
                                  {"max-grad-norm", options.maxGradNorm.has_value()},
                                  {"optimizer-state", options.narrowState.has_value()},
                                  {"accumulate", options.accumulate},
                                  {"fuse-grad-norm", options.fuseGradNorm.has_value()}})
    if (given && !options.optimizer)
      return ("--" + flag + " needs --optimizer adamw").str();
  if (options.accumulate && options.fuseGradNorm.value_or(false))
    return "--fuse-grad-norm cannot go with microbatches, whose sum has the norm";
  Flags ofLoss = {{"label-smoothing", options.labelSmoothing.has_value()},
                  {"z-loss", options.zLoss.has_value()},
                  {"loss-chunk", options.lossChunk.has_value()},
                  {"balancing-loss", options.balancingLoss.has_value()},
                  {"evaluation", options.evaluation},
                  {"optimizer", options.optimizer}};
  for (Flags flags : {Flags{{"quantize-head", options.quantizeHead},
                            {"logit-softcap", options.logitSoftcap.has_value()}},
                      ofLoss})
    for (auto [flag, given] : flags)
      if (given && !options.wholeModel)
        return ("--" + flag + " needs --whole-model").str();
  for (auto [flag, given] : ofLoss)
    if (given && options.inference)
      return ("--" + flag + " cannot go with --inference, which has no loss").str();
  for (auto [flag, given] :
       Flags{{"tp", options.tp > 1}, {"cp", options.cp > 1}, {"ep", options.ep > 1}})
    if (given && options.cache)
      return ("--" + flag + " cannot go with --cache, which cannot be sharded").str();
  return std::nullopt;
}

static AdamW getOptimizer(const CompileOptions &options) {
  AdamW settings;
  settings.beta1 = options.adamBeta1.value_or(settings.beta1);
  settings.beta2 = options.adamBeta2.value_or(settings.beta2);
  settings.epsilon = options.adamEpsilon.value_or(settings.epsilon);
  settings.weightDecay = options.weightDecay.value_or(settings.weightDecay);
  settings.maxGradientNorm = options.maxGradNorm.value_or(settings.maxGradientNorm);
  settings.hasNarrowState = options.narrowState.value_or(false);
  settings.accumulates = options.accumulate;
  settings.takesNormFromBackward = options.fuseGradNorm.value_or(false);
  return settings;
}

static OwningOpRef<ModuleOp> importConfig(MLIRContext &context, llvm::MemoryBufferRef source,
                                          const CompileOptions &options) {
  ImportOptions import;
  import.batch = options.batch.value_or(import.batch);
  import.seq = options.seq.value_or(import.seq);
  import.documents = options.documents;
  import.cache = options.cache;
  import.dropout = options.dropout;
  import.layer = options.layer;
  import.wholeModel = options.wholeModel;
  import.inference = options.inference;
  import.quantizeHead = options.quantizeHead;
  import.loss = {options.labelSmoothing.value_or(0), options.logitSoftcap.value_or(0),
                 options.zLoss.value_or(0), options.lossChunk};
  import.evaluation = options.evaluation;
  import.balancing = options.balancingLoss;
  if (options.optimizer)
    import.optimizer = getOptimizer(options);
  import.fp32Gradients = options.fp32Gradients;
  return importHuggingFaceConfig(source, import, &context);
}

static OwningOpRef<ModuleOp> parseMlir(MLIRContext &context, llvm::MemoryBufferRef source,
                                       const CompileOptions &options) {
  StringRef name = source.getBufferIdentifier();
  Location file = FileLineColLoc::get(&context, name, 0, 0);
  for (auto [flag, given] :
       {std::pair("batch", options.batch.has_value()), std::pair("seq", options.seq.has_value()),
        std::pair("documents", options.documents.has_value()),
        std::pair("cache", options.cache.has_value()),
        std::pair("dropout", options.dropout.has_value()),
        std::pair("layer", options.layer.has_value()),
        std::pair("whole-model", options.wholeModel)}) {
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
  if (std::optional<std::string> objection = findModelObjection(options))
    return llvm::createStringError(*objection);
  DiagnosticCollector diagnostics(&context);
  OwningOpRef<ModuleOp> module = isConfig(source) ? importConfig(context, source, options)
                                                  : parseMlir(context, source, options);
  if (!module || failed(inlineCalls(*module)))
    return diagnostics.getError();
  return module;
}

llvm::Expected<OwningOpRef<ModuleOp>> te::loadSource(MLIRContext &context, StringRef path,
                                                     const CompileOptions &options) {
  auto file = readProgramFile(path);
  if (!file)
    return file.takeError();
  return parseSource(context, **file, options);
}
