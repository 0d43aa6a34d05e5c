#include "ProgramFile.h"

#include "Errors.h"
#include "te/Driver/Compiler.h"
#include "te/Driver/Diagnostics.h"
#include "te/Runner/Safetensors.h"
#include "te/Support/ModelFiles.h"
#include "te/runtime.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using namespace mlir::te::runner;

/// What a FlatBuffer can hold.
constexpr int64_t kLargestArtifact = INT32_MAX;

static bool isArtifact(llvm::MemoryBufferRef file) {
  return file.getBufferIdentifier().ends_with(".tem") || file.getBuffer().substr(4, 4) == "TEM1";
}

static llvm::Error refuseIdleFlags(const RunOptions &options, bool artifact) {
  if (artifact && options.compareRecipes)
    return fail("--compare-recipes needs MLIR or a config.json; an artifact has its recipe");
  if (artifact && options.asIs)
    return fail("--as-is has no effect on an artifact, which is compiled already");
  for (const auto &[group, flag] : options.compileFlags) {
    if (artifact)
      return fail("--{0} has no effect on an artifact, which is compiled already{1}", flag,
                  flag == "batch" || flag == "seq" ? "; --size sets live sizes" : "");
    if (group == OptionGroup::Training && options.asIs)
      return fail("--{0} has no effect with --as-is", flag);
    if (group == OptionGroup::CodeGeneration && options.device.name == getCpuDevice().name)
      return fail("--{0} has no effect with --device cpu, which generates no code", flag);
  }
  return llvm::Error::success();
}

static llvm::Error checkRankFlags(const RunOptions &options, bool isSharded) {
  if (!options.peerFlag.empty() && (!isSharded || options.device.name != getCudaDevice().name))
    return fail("--{0} has an effect only on a sharded program with --device cuda",
                options.peerFlag);
  if (isSharded && options.rawOutputs)
    return fail("--raw-outputs cannot show the memory of several ranks");
  if (isSharded && options.compareRecipes && options.device.name == getCudaDevice().name)
    return fail("--compare-recipes runs a sharded program only with --device cpu");
  return llvm::Error::success();
}

static llvm::Expected<OwningOpRef<ModuleOp>> parseArtifact(MLIRContext &context,
                                                           llvm::MemoryBufferRef file) {
  te_artifact *opened = nullptr;
  std::unique_ptr<te_status, decltype(&te_status_destroy)> status(
      te_artifact_open_bytes(file.getBufferStart(), file.getBufferSize(), &opened),
      te_status_destroy);
  if (status)
    return fail("{0}: {1}", file.getBufferIdentifier(), te_status_message(status.get()));
  std::unique_ptr<te_artifact, decltype(&te_artifact_destroy)> artifact(opened,
                                                                        te_artifact_destroy);
  return parseSource(context, {te_artifact_describe(opened)->ir, "<the artifact's IR>"}, {});
}

static llvm::Expected<OwningOpRef<ModuleOp>>
prepareSource(MLIRContext &context, llvm::MemoryBufferRef file, const RunOptions &options) {
  CompileOptions compile = options.compile;
  if (!isConfig(file) && !options.weights.empty())
    compile.layer.reset();
  if (isConfig(file) && compile.optimizer && options.training.microbatches > 1)
    compile.accumulate = true;
  if (isConfig(file) && compile.wholeModel && !compile.inference &&
      !options.training.validationData.empty())
    compile.evaluation = true;
  llvm::Expected<OwningOpRef<ModuleOp>> module = parseSource(context, file, compile);
  if (module && !options.asIs)
    if (llvm::Error error = runTrainingPipeline(**module, compile))
      return error;
  return module;
}

llvm::Expected<ProgramFile> runner::openProgram(MLIRContext &context, const RunOptions &options) {
  auto buffer = readProgramFile(options.file, kLargestArtifact);
  if (!buffer)
    return buffer.takeError();
  llvm::MemoryBufferRef file = **buffer;
  bool artifact = isArtifact(file);
  if (llvm::Error error = refuseIdleFlags(options, artifact))
    return error;
  auto module = artifact ? parseArtifact(context, file) : prepareSource(context, file, options);
  if (!module)
    return module.takeError();
  if (DiagnosticCollector diagnostics(&context); failed(verifyInterpretable(**module)))
    return diagnostics.getError();
  Program program{.module = **module,
                  .artifact = artifact ? file.getBuffer() : "",
                  .config = !artifact && isConfig(file) ? file.getBuffer() : "",
                  .options = &options.compile,
                  .shards = Shards(**module),
                  .peers = options.peers};
  if (llvm::Error error = checkRankFlags(options, program.shards.getRanks() > 1))
    return error;
  if (llvm::Error error = program.shards.getWholes(**module).moveInto(program.tensors))
    return error;
  if (!options.outputs.empty() &&
      llvm::is_contained(llvm::map_range(program.tensors, std::mem_fn(&ProgramTensor::name)),
                         kMetadataKey))
    return fail("--outputs cannot hold a tensor named '{0}'; rename it", kMetadataKey);
  return ProgramFile{std::move(*buffer), std::move(*module), std::move(program)};
}
