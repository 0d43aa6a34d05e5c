#include "te/Driver/Compiler.h"

#include "ArtifactWriter.h"
#include "DescribePlan.h"
#include "Phases.h"
#include "dialects/kernel/Annotations.h"
#include "dialects/plan/Ops.h"
#include "dialects/te/Ops.h"
#include "dialects/te/Ranks.h"
#include "dialects/te/Signature.h"
#include "mlir/IR/Verifier.h"
#include "te/Cuda/Emitter.h"
#include "te/Driver/Diagnostics.h"
#include "te/Driver/Tuning.h"
#include "te/Target/Speeds.h"
#include "te/Target/Target.h"
#include "te/Transforms/Passes.h"
#include "llvm/Support/Path.h"

using namespace mlir;
using namespace mlir::te;
using llvm::Error;
using llvm::Expected;

namespace {

template <class... Ops>
bool containsOp(ModuleOp module) {
  return module
      .walk([](Operation *op) {
        return isa<Ops...>(op) ? WalkResult::interrupt() : WalkResult::advance();
      })
      .wasInterrupted();
}

/// The first phase that `module` has not been through. Where that cannot be told, running a phase
/// again changes nothing.
Phase findLevel(ModuleOp module) {
  if (containsOp<plan::EntryOp>(module))
    return Phase::Memory;
  bool hasRecipe = module->hasAttr(kSegmentAttr) || module.lookupSymbol(kUpdateScalesEntry) ||
                   module.lookupSymbol(kQuantizeWeightsEntry) ||
                   (module.lookupSymbol(kBackwardEntry) && containsOp<ScaledGemmOp>(module));
  return hasRecipe || containsOp<kernel::KernelOp>(module) ? Phase::Legalization : Phase::Training;
}

/// What verifyProgram checks, of a plan, whose entry points are declarations.
LogicalResult verifySignatures(ModuleOp plan) {
  OwningOpRef<ModuleOp> program = ModuleOp::create(plan.getLoc());
  for (auto declaration : plan.getOps<func::FuncOp>()) {
    if (!declaration.isDeclaration())
      return declaration.emitOpError("has a body, in a program whose entries are planned");
    func::FuncOp entry = declaration.clone();
    program->push_back(entry);
    OpBuilder builder = OpBuilder::atBlockEnd(entry.addEntryBlock());
    func::ReturnOp::create(builder, entry.getLoc());
  }
  return verifyProgram(*program);
}

std::string print(ModuleOp module) {
  std::string text;
  llvm::raw_string_ostream os(text);
  module.print(os, OpPrintingFlags().assumeVerified());
  return text;
}

/// Returns whether any tile program did prefetch.
bool stopPrefetching(kernel::KernelOp kernel) {
  bool changed = false;
  for (auto tileProgram : kernel.getOps<kernel::TileProgramOp>()) {
    kernel::ScheduleAttr old = tileProgram.getScheduleAttr();
    changed |= old.getPrefetch() > 0;
    tileProgram.setScheduleAttr(old.withResources(/*prefetch=*/0, old.getOccupancy()));
  }
  return changed;
}

/// Halves what the threads hold of each long row, where they can loop over it. Returns whether any
/// could.
bool splitIntoChunks(kernel::KernelOp kernel) {
  bool changed = false;
  for (auto tileProgram : kernel.getOps<kernel::TileProgramOp>()) {
    kernel::ScheduleAttr old = tileProgram.getScheduleAttr();
    if (old.getVectors() == 1 || old.getSegmentsPerCta() > 1 || tileProgram.getGroups() ||
        tileProgram.getOps<kernel::RowReduceOp>().empty() ||
        !llvm::all_of(llvm::make_pointer_range(*tileProgram.getBody()), kernel::canRunInChunks))
      continue;
    tileProgram.setScheduleAttr(kernel::ScheduleAttr::get(
        old.getContext(), /*tile_rows=*/old.getRowTeams(), old.getSegmentColumns(),
        /*segments_per_cta=*/1, old.getThreadsPerRow(), old.getRowTeams(), /*rows_per_thread=*/1,
        /*prefetch=*/0, old.getOccupancy(), old.getReversed(), 2 * old.getChunks()));
    changed = true;
  }
  return changed;
}

/// Takes one module through the phases, in place.
class Lowering {
public:
  Lowering(ModuleOp module, const CompileOptions &options)
      : module(module), options(options), diagnostics(module.getContext()) {}

  Error check(Phase first) {
    if (Error error = checkOptions(options, first))
      return error;
    if (failed(verify(module)) ||
        failed(first > Phase::Plan ? verifySignatures(module) : verifyProgram(module)))
      return diagnostics.getError();
    for (auto [flag, given] :
         {std::pair("inference", options.inference), std::pair("save minimal", options.saveMinimal),
          std::pair("reuse-weights", options.reuseWeights.value_or(false))})
      if (given && !module.lookupSymbol(kForwardEntry))
        return llvm::createStringError("--%s has no effect on a program without a @forward", flag);
    bool willBeSharded = options.tp > 1 || options.cp > 1 || options.ep > 1;
    if ((options.linkBandwidth || options.linkLatency) && !willBeSharded &&
        getRankGroups(module).empty())
      return llvm::createStringError(
          "--link-bandwidth and --link-latency have no effect on a program that is not sharded");
    return Error::success();
  }

  Error run(Phase phase) {
    if (phase == Phase::Plan && (options.ncclSms || options.ncclSmsAlways) &&
        getRankGroups(module).empty())
      return llvm::createStringError("--nccl-sms has no effect on a program that is not sharded");
    PassManager passes(module.getContext(), ModuleOp::getOperationName());
    buildPhase(passes, phase, options);
    return failed(passes.run(module)) ? diagnostics.getError() : Error::success();
  }

  Expected<Compilation> compile(Phase first, KernelCompiler &kernelCompiler) {
    static constexpr StringLiteral kDumpNames[] = {
        "1-training.mlir", "2-legalized.mlir", "3-kernels.mlir", "4-plan.mlir", "5-memory.mlir"};
    if (Error error = check(first))
      return error;
    std::optional<TuningFile> tuning;
    if (!options.tuning.empty())
      if (Error error = TuningFile::read(options.tuning).moveInto(tuning))
        return error;
    std::string ir = print(module);
    if (Error error = dump("0-source.mlir", ir))
      return error;
    for (auto [phase, name] :
         llvm::drop_begin(llvm::zip_equal(kPhases, kDumpNames), size_t(first))) {
      if (tuning && phase == Phase::Kernels)
        setTuningConfig(module, tuning->getConfig(options.target));
      if (Error error = run(phase))
        return error;
      if (phase == Phase::Kernels)
        module->removeAttr(kTuningConfigAttr);
      if (phase == Phase::Training)
        ir = print(module);
      if (Error error = isDumping() ? dump(name, print(module)) : Error::success())
        return error;
    }

    llvm::StringMap<KernelBinary> binaries;
    do {
      if (Error error = compileKernels(kernelCompiler, binaries))
        return error;
    } while (grantRegisters(binaries));
    FailureOr<std::string> artifact = writeArtifact(module, binaries, options, ir);
    if (failed(artifact))
      return diagnostics.getError();
    Report report = describePlan(module, binaries);
    report.target = options.target;
    report.linkBandwidth = options.linkBandwidth.value_or(speeds::kLinkBandwidth);
    report.linkLatency = options.linkLatency.value_or(speeds::kLinkLatency);
    if (tuning)
      for (const std::string &remark : tuning->review(report))
        diagnostics.addRemark({RemarkKind::Tuning, options.tuning, remark});
    report.remarks = diagnostics.getRemarks();
    return Compilation{std::move(*artifact), std::move(report)};
  }

private:
  Error compileKernels(KernelCompiler &kernelCompiler, llvm::StringMap<KernelBinary> &binaries) {
    Expected<std::vector<KernelSource>> sources = emitKernels(module);
    if (!sources)
      return sources.takeError();
    if (options.runOn) {
      int architecture = llvm::cantFail(findTarget(options.target)).architecture;
      for (KernelSource &source : *sources)
        source.text.insert(0, "#define TE_PLAN_ARCH " + std::to_string(10 * architecture) + "\n");
    }
    // Sources are dumped first, to be there when one does not compile.
    for (const DeviceHeader &header : getDeviceHeaders())
      if (Error error = dump(header.name, header.text))
        return error;
    for (const KernelSource &source : *sources)
      if (Error error = dump(source.name + ".cu", source.text))
        return error;

    Expected<std::vector<KernelBinary>> compiled =
        kernelCompiler.compile(*sources, options.runOn.value_or(options.target));
    if (!compiled)
      return compiled.takeError();
    for (auto [source, binary] : llvm::zip_equal(*sources, *compiled)) {
      if (Error error = dump(source.name + ".cubin", binary.image))
        return error;
      if (!binary.remark.empty())
        diagnostics.addRemark({RemarkKind::KernelCache, "", binary.remark});
      if (binary.isSerialized)
        diagnostics.addRemark(
            {RemarkKind::Other, "",
             "ptxas runs the products of " + source.name + " one at a time, which is slower"});
      binaries[source.name] = std::move(binary);
    }
    return Error::success();
  }

  /// A schedule's occupancy is a guess at the registers that its kernel needs. Where that was too
  /// few, this lowers it, or else stops prefetching, or else loops over long rows. It says whether
  /// the kernels are to be compiled again.
  bool grantRegisters(const llvm::StringMap<KernelBinary> &binaries) {
    bool changed = false;
    for (auto kernel : module.getOps<kernel::KernelOp>()) {
      if (binaries.at(kernel.getSymName()).spillBytes == 0)
        continue;
      if (kernel.getOccupancy() == 1) {
        changed |= stopPrefetching(kernel) || splitIntoChunks(kernel);
        continue;
      }
      kernel.setOccupancy(kernel.getOccupancy() - 1);
      changed = true;
    }
    return changed;
  }

  bool isDumping() const { return !options.dumpDir.empty(); }

  Error dump(const Twine &name, StringRef contents) const {
    if (!isDumping())
      return Error::success();
    std::string path = (options.dumpDir + "/" + name).str();
    if (Error error = createFolder(llvm::sys::path::parent_path(path)))
      return error;
    return writeFile(path, contents);
  }

  ModuleOp module;
  const CompileOptions &options;
  DiagnosticCollector diagnostics;
};

Expected<Compilation> compileFrom(Phase first, ModuleOp module, const CompileOptions &options,
                                  KernelCompiler &kernelCompiler) {
  OwningOpRef<ModuleOp> copy = module.clone();
  return Lowering(*copy, options).compile(std::max(first, findLevel(module)), kernelCompiler);
}

} // namespace

Error te::runTrainingPipeline(ModuleOp module, const CompileOptions &options) {
  Lowering lowering(module, options);
  Phase first = findLevel(module);
  if (Error error = lowering.check(first))
    return error;
  return first == Phase::Training ? lowering.run(first) : Error::success();
}

Expected<Compilation> te::compile(ModuleOp module, const CompileOptions &options,
                                  KernelCompiler &kernelCompiler) {
  return compileFrom(Phase::Training, module, options, kernelCompiler);
}

Expected<Compilation> te::compile(ModuleOp module, const CompileOptions &options) {
  return compile(module, options, *createNvrtcCompiler());
}

Expected<Compilation> te::compileAsIs(ModuleOp module, const CompileOptions &options,
                                      KernelCompiler &kernelCompiler) {
  // The other options were for the steps that brought `module` this far.
  CompileOptions codeGeneration{.target = options.target,
                                .runOn = options.runOn,
                                .deterministic = options.deterministic,
                                .requireNative = options.requireNative,
                                .requireFusion = options.requireFusion,
                                .gemms = options.gemms,
                                .attention = options.attention,
                                .schedule = options.schedule,
                                .tuning = options.tuning,
                                .dumpDir = options.dumpDir,
                                .ncclSms = options.ncclSms,
                                .ncclSmsAlways = options.ncclSmsAlways};
  return compileFrom(Phase::Legalization, module, codeGeneration, kernelCompiler);
}

Expected<std::vector<KernelSource>> te::emitKernels(ModuleOp module) {
  DiagnosticCollector diagnostics(module.getContext());
  ProgramDims dims(module);
  std::vector<KernelSource> sources;
  for (auto kernel : module.getOps<kernel::KernelOp>()) {
    if (int64_t count = kernel.getBody()->getNumArguments(); count > limits::kKernelBuffers) {
      emitError(kernel.getLoc()) << "the kernel " << kernel.getSymName() << " would take " << count
                                 << " buffers, but the limit is " << limits::kKernelBuffers
                                 << "; join fewer tensors at a time";
      return diagnostics.getError();
    }
    FailureOr<std::string> text = emitKernel(kernel, dims);
    if (failed(text))
      return diagnostics.getError();
    sources.push_back({kernel.getSymName().str(), std::move(*text)});
  }
  return sources;
}
