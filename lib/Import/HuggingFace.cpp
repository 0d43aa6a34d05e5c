#include "te/Import/HuggingFace.h"

#include "lib/Import/Documents.h"
#include "lib/Import/Model.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/Verifier.h"

using namespace mlir;
using namespace mlir::te;

static LogicalResult checkOptions(const ImportOptions &options, Location location) {
  if (options.batch < 1 || options.seq < 1 || options.batch > limits::kExtent / options.seq)
    return emitError(location) << "--batch is " << options.batch << " and --seq is " << options.seq
                               << ", but both must be positive and their product at most "
                               << limits::kExtent;
  if (options.dropout && !isRate(*options.dropout))
    return emitError(location) << "--dropout must be at least 0 and below 1";
  if (options.cache && (!options.inference || options.documents))
    return emitError(location) << "--cache needs --inference, and cannot go with --documents";
  if (options.cache && options.batch > limits::kExtent / *options.cache)
    return emitError(location) << "the product of --batch and --cache must be at most "
                               << limits::kExtent;
  if (options.layer && *options.layer < 0)
    return emitError(location) << "--layer is " << *options.layer << ", but blocks count from 0";
  return success();
}

static LogicalResult checkOptimizer(const AdamW &settings, Location location) {
  if (!isRate(settings.beta1) || !isRate(settings.beta2))
    return emitError(location) << "--adam-beta1 and --adam-beta2 must be below 1";
  if (!std::isnormal(float(settings.epsilon)))
    return emitError(location) << "--adam-epsilon must be positive and in the range of FP32";
  if (!std::isfinite(float(settings.weightDecay)) ||
      !std::isfinite(float(settings.maxGradientNorm)))
    return emitError(location) << "--weight-decay and --max-grad-norm must be in the range of FP32";
  return success();
}

static LogicalResult checkModelOptions(const ImportOptions &options, Location location) {
  if (options.layer)
    return emitError(location) << "--layer cannot go with --whole-model, which has every block";
  if (options.documents && options.batch * options.seq > kMaxPackedTokens)
    return emitError(location) << "with --documents, a whole model takes at most "
                               << kMaxPackedTokens << " tokens; lower --batch or --seq";
  if (options.loss.labelSmoothing > 1)
    return emitError(location) << "--label-smoothing must be at most 1";
  for (auto [flag, value] :
       {std::pair("logit-softcap", options.loss.softcap), {"z-loss", options.loss.zLoss}})
    if (value != 0 && !std::isnormal(float(value)))
      return emitError(location) << "--" << flag << " must be in the range of FP32";
  if (!std::isfinite(float(options.balancing.value_or(0))))
    return emitError(location) << "--balancing-loss must be in the range of FP32";
  return options.optimizer ? checkOptimizer(*options.optimizer, location) : success();
}

static OwningOpRef<ModuleOp> importModel(ConfigFile &file, ImportOptions options,
                                         MLIRContext *context) {
  if (failed(checkModelOptions(options, UnknownLoc::get(context))))
    return nullptr;
  if (options.inference)
    options.dropout = options.dropout.value_or(0);
  DecoderModel model = readDecoderModel(Config(file), options);
  if (file.hasFailed())
    return nullptr;
  OwningOpRef<ModuleOp> module = buildDecoderModel(model, options, file.locate("model_type"));
  if (options.evaluation) {
    options.dropout = 0;
    addEvaluation(*module, readDecoderModel(Config(file), options), options);
  }
  if (options.optimizer)
    addOptimizerStep(*module, *options.optimizer, options.fp32Gradients);
  // Unlike a block, a model can pass the limits on a whole program.
  return succeeded(verify(*module)) && succeeded(verifyProgram(*module)) ? std::move(module)
                                                                         : nullptr;
}

OwningOpRef<ModuleOp> te::importHuggingFaceConfig(llvm::MemoryBufferRef config,
                                                  const ImportOptions &options,
                                                  MLIRContext *context) {
  context->loadDialect<TEDialect, func::FuncDialect>();
  ConfigFile file(config, context);
  if (file.hasFailed() || failed(checkOptions(options, UnknownLoc::get(context))))
    return nullptr;
  if (options.wholeModel)
    return importModel(file, options, context);
  DecoderBlock block = readDecoderBlock(Config(file), options);
  if (file.hasFailed())
    return nullptr;
  OwningOpRef<ModuleOp> module = buildDecoderBlock(block, options, file.locate("model_type"));
  return succeeded(verify(*module)) ? std::move(module) : nullptr;
}
