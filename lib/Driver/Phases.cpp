#include "Phases.h"

#include "mlir/Transforms/Passes.h"
#include "te/Kernel/Passes.h"
#include "te/Plan/Passes.h"
#include "te/Shard/Passes.h"
#include "te/Support/Remarks.h"
#include "te/Target/Target.h"
#include "te/Transforms/Passes.h"

using namespace mlir;
using namespace mlir::te;

static ApplyRecipePassOptions getRecipeOptions(const CompileOptions &options) {
  ApplyRecipePassOptions recipe;
  RecipeKind kind = recipe.recipe = options.recipe.value_or(recipe.recipe);
  recipe.format = options.fp8Format.value_or(RecipeAttr::getDefaultFormat(kind));
  recipe.margin = options.margin.value_or(recipe.margin);
  recipe.history = options.amaxHistory.value_or(recipe.history);
  recipe.algorithm = options.amaxAlgorithm.value_or(recipe.algorithm);
  recipe.epsilon = options.amaxEpsilon.value_or(recipe.epsilon);
  recipe.powerOfTwo = options.powerOfTwoScales.value_or(RecipeAttr::getDefaultPowerOfTwo(kind));
  recipe.squareWeights = options.squareWeights.value_or(RecipeAttr::getDefaultSquareWeights(kind));
  recipe.hadamard = options.hadamard.value_or(recipe.hadamard);
  recipe.stochasticRounding = options.stochasticRounding.value_or(recipe.stochasticRounding);
  recipe.teExact = options.teExact;
  llvm::append_range(recipe.keepBf16, options.keepBf16);
  llvm::append_range(recipe.rowQuantized, options.rowQuantized);
  return recipe;
}

static TrainingOptions getTrainingOptions(const CompileOptions &options) {
  TrainingOptions training{.recipe = getRecipeOptions(options)};
  training.inference = options.inference;
  training.saveMinimal = options.saveMinimal;
  training.repeatProducts = options.saveMinimal && options.wholeModel;
  training.reuseWeights = options.reuseWeights.value_or(options.optimizer && !options.saveMinimal);
  llvm::append_range(training.fp32Gradients, options.fp32Gradients);
  llvm::append_range(training.accumulatedGradients, options.accumulatedGradients);
  training.statistics = options.statistics;
  return training;
}

static void addSharding(OpPassManager &passes, const CompileOptions &options) {
  ShardPassOptions shard;
  shard.tp = options.tp.value_or(shard.tp);
  shard.sequenceParallel = options.sequenceParallel;
  shard.cp = options.cp.value_or(shard.cp);
  shard.cpCommType = options.cpCommType.value_or(shard.cpCommType);
  shard.ep = options.ep.value_or(shard.ep);
  shard.expertCapacity = options.expertCapacity.value_or(shard.expertCapacity);
  if (shard.tp == 1 && shard.cp == 1 && shard.ep == 1)
    return;
  passes.addPass(createLowerDensePass());
  passes.addPass(createCanonicalizerPass());
  passes.addPass(createShardPass(shard));
}

static void addOverlap(OpPassManager &passes, const CompileOptions &options) {
  if (options.overlap == Overlap::Never)
    return;
  OverlapCollectivesPassOptions overlap;
  overlap.always = options.overlap == Overlap::Always;
  overlap.linkBandwidth = options.linkBandwidth.value_or(overlap.linkBandwidth);
  overlap.linkLatency = options.linkLatency.value_or(overlap.linkLatency);
  overlap.ncclSms = options.ncclSms.value_or(overlap.ncclSms);
  passes.addPass(createOverlapCollectivesPass(overlap));
}

static void addPasses(OpPassManager &passes, Phase phase, const CompileOptions &options) {
  switch (phase) {
  case Phase::Training:
    passes.addPass(createInlineCallsPass());
    if (options.quantizeAttention)
      passes.addPass(createQuantizeAttentionPass());
    addSharding(passes, options);
    buildTrainingPipeline(passes, getTrainingOptions(options));
    addOverlap(passes, options);
    break;
  case Phase::Legalization:
    passes.addPass(
        createChooseAttentionPass({options.target, options.attention, options.deterministic}));
    passes.addPass(createLegalizePass({options.target}));
    break;
  case Phase::Kernels:
    passes.addPass(createGenerateAttentionPass({options.deterministic}));
    passes.addPass(createDecomposePass());
    buildKernelPipeline(passes, {options.target, options.schedule, options.gemms});
    break;
  case Phase::Plan:
    passes.addPass(createFormPlainGroupedGemmsPass());
    passes.addPass(createLowerToPlanPass({options.target, options.deterministic}));
    passes.addPass(createMergeKernelsPass());
    passes.addPass(createAssignStreamsPass({.ncclSms = options.ncclSms.value_or(speeds::kNcclSms),
                                            .ncclSmsAlways = options.ncclSmsAlways}));
    break;
  case Phase::Memory:
    passes.addPass(createPlanMemoryPass());
    break;
  }
}

namespace {
/// Runs passes, and makes an error of their first remark of a kind that a flag refuses.
struct RefuseRemarksPass : PassWrapper<RefuseRemarksPass, OperationPass<ModuleOp>> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(RefuseRemarksPass)

  explicit RefuseRemarksPass(const CompileOptions &options) {
    using enum RemarkKind;
    if (options.requireFusion)
      flags[DeclinedFusion] = flags[LibraryGemm] = "--require-fusion";
    if (options.requireNative)
      flags[Emulation] = flags[Fallback] = "--require-native";
  }

  void getDependentDialects(DialectRegistry &registry) const override {
    passes.getDependentDialects(registry);
  }

  void runOnOperation() override {
    std::optional<std::pair<Location, std::string>> first;
    {
      ScopedDiagnosticHandler handler(&getContext(), [&](Diagnostic &diagnostic) {
        StringRef flag = flags.lookup(getRemarkKind(diagnostic));
        if (!flag.empty() && !first)
          first.emplace(diagnostic.getLocation(), flag.str() + " is set, but " + diagnostic.str());
        return success(!flag.empty());
      });
      if (failed(runPipeline(passes, getOperation())))
        return signalPassFailure();
    }
    if (!first)
      return;
    emitError(first->first, first->second);
    signalPassFailure();
  }

  DenseMap<RemarkKind, StringRef> flags;
  OpPassManager passes{ModuleOp::getOperationName()};
};
} // namespace

void te::buildPhase(OpPassManager &passes, Phase phase, const CompileOptions &options) {
  if (!options.requireFusion && !options.requireNative)
    return addPasses(passes, phase, options);
  auto strict = std::make_unique<RefuseRemarksPass>(options);
  addPasses(strict->passes, phase, options);
  passes.addPass(std::move(strict));
}

/// Library calls that the card lacks are found later, when the artifact is validated.
static llvm::Error checkRunOn(StringRef planned, StringRef runOn) {
  llvm::Expected<Target> plan = findTarget(planned);
  if (!plan)
    return plan.takeError();
  llvm::Expected<Target> card = findTarget(runOn);
  if (!card)
    return card.takeError();
  StringRef lacks;
  if (plan->architecture == 90 && card->architecture != 90)
    lacks = "wgmma";
  else if (plan->architecture >= 89 && card->architecture < 89)
    lacks = "FP8 instructions";
  else if (plan->sharedBytes > card->sharedBytes)
    lacks = "shared memory";
  if (lacks.empty())
    return llvm::Error::success();
  return llvm::createStringError("--run-on " + runOn + " lacks the " + lacks + " that a plan for " +
                                 planned + " counts on");
}

llvm::Error te::checkOptions(const CompileOptions &options, Phase first) {
  if (options.runOn)
    if (llvm::Error error = checkRunOn(options.target, *options.runOn))
      return error;
  RecipeKind recipe = getRecipeOptions(options).recipe;
  auto unless = [](bool holds, StringRef need) { return holds ? "" : need; };
  auto needs = [&](ArrayRef<RecipeKind> readers, StringRef need) {
    return unless(llvm::is_contained(readers, recipe), need);
  };
  using enum RecipeKind;
  StringRef fp8 =
      needs({Delayed, Current, Block, Mxfp8}, "needs --recipe delayed, current, block or mxfp8");
  StringRef delayed = needs(Delayed, "needs --recipe delayed");
  StringRef current = needs({Current, Block}, "needs --recipe current or block");
  StringRef square = needs({Block, Mxfp8, Nvfp4}, "needs --recipe block, mxfp8 or nvfp4");
  StringRef nvfp4 = needs(Nvfp4, "needs --recipe nvfp4");
  // Only a program that was sharded by hand can start transfers of its own.
  bool isAllPlain =
      options.overlap == Overlap::Never && (options.tp > 1 || options.cp > 1 || options.ep > 1);
  StringRef sparing =
      unless(!isAllPlain || options.ncclSmsAlways, "has no effect with --overlap never");
  StringRef quantizing = unless(recipe != Bf16, "needs a --recipe other than bf16");
  StringRef backward = unless(!options.inference, "cannot go with --inference");

  struct Use {
    StringRef flag;
    bool given;
    StringRef objection = "";
    Phase reader = Phase::Training;
  };
  for (Use use : {
           Use{"recipe", options.recipe.has_value()},
           Use{"fp8-format", options.fp8Format.has_value(), fp8},
           Use{"margin", options.margin.has_value(), delayed},
           Use{"amax-history", options.amaxHistory.has_value(), delayed},
           Use{"amax-algorithm", options.amaxAlgorithm.has_value(), delayed},
           Use{"amax-epsilon", options.amaxEpsilon.has_value(), current},
           Use{"power-of-two-scales", options.powerOfTwoScales.has_value(), current},
           Use{"square-weights", options.squareWeights.has_value(), square},
           Use{"hadamard", options.hadamard.has_value(), nvfp4},
           Use{"stochastic-rounding", options.stochasticRounding.has_value(), nvfp4},
           Use{"quantize-head", options.quantizeHead, quantizing},
           Use{"te-exact", options.teExact},
           Use{"quantize-attention", options.quantizeAttention},
           Use{"stats", options.statistics},
           Use{"tp", options.tp.has_value()},
           Use{"sequence-parallel", options.sequenceParallel,
               unless(options.tp > 1, "needs --tp 2 or more")},
           Use{"overlap", options.overlap.has_value()},
           Use{"cp", options.cp.has_value()},
           Use{"cp-comm-type", options.cpCommType.has_value(),
               unless(options.cp > 1, "needs --cp 2 or more")},
           Use{"ep", options.ep.has_value()},
           Use{"expert-capacity", options.expertCapacity.has_value(),
               unless(options.ep > 1, "needs --ep 2 or more")},
           Use{"keep-bf16", !options.keepBf16.empty()},
           Use{"row-quantized", !options.rowQuantized.empty()},
           Use{"inference", options.inference},
           Use{"save minimal", options.saveMinimal,
               unless(!options.inference, "cannot go with --inference, which saves nothing")},
           Use{"reuse-weights", options.reuseWeights.value_or(false), backward},
           Use{"fp32-gradients", !options.fp32Gradients.empty(), backward},
           Use{"accumulated-gradients", !options.accumulatedGradients.empty(), backward},
           Use{"deterministic", options.deterministic, "", Phase::Kernels},
           Use{"attention", !options.attention.empty(), "", Phase::Legalization},
           Use{"nccl-sms", options.ncclSms.has_value(), sparing, Phase::Plan},
           Use{"nccl-sms-always", options.ncclSmsAlways, "", Phase::Plan},
           Use{"require-fusion", options.requireFusion, "", Phase::Kernels},
           Use{"require-native", options.requireNative, "", Phase::Plan},
           Use{"gemms", !options.gemms.empty(), "", Phase::Kernels},
           Use{"schedule", !options.schedule.empty(), "", Phase::Kernels},
           Use{"tuning", !options.tuning.empty(),
               unless(options.gemms.empty() && options.schedule.empty(),
                      "cannot go with --gemms or --schedule; edit the file's choices instead"),
               Phase::Kernels},
       }) {
    if (use.reader < first)
      use.objection = "has no effect: the program is past the step that reads it";
    if (use.given && !use.objection.empty())
      return llvm::createStringError("--" + use.flag + " " + use.objection);
  }
  return llvm::Error::success();
}
