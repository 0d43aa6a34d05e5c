#include "te/Import/HuggingFace.h"

#include "lib/Import/Block.h"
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
  if (options.layer && *options.layer < 0)
    return emitError(location) << "--layer is " << *options.layer << ", but blocks count from 0";
  return success();
}

OwningOpRef<ModuleOp> te::importHuggingFaceConfig(llvm::MemoryBufferRef config,
                                                  const ImportOptions &options,
                                                  MLIRContext *context) {
  context->loadDialect<TEDialect, func::FuncDialect>();
  ConfigFile file(config, context);
  if (file.hasFailed() || failed(checkOptions(options, UnknownLoc::get(context))))
    return nullptr;
  DecoderBlock block = readDecoderBlock(Config(file), options);
  if (file.hasFailed())
    return nullptr;
  OwningOpRef<ModuleOp> module = buildDecoderBlock(block, options, file.locate("model_type"));
  return succeeded(verify(*module)) ? std::move(module) : nullptr;
}
