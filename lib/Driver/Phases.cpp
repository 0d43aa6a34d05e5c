#include "Phases.h"

#include "te/Attention/Passes.h"
#include "te/Kernel/Passes.h"
#include "te/Plan/Passes.h"
#include "te/Transforms/Passes.h"

using namespace mlir;
using namespace mlir::te;

static TrainingOptions getTrainingOptions(const CompileOptions &options) {
  TrainingOptions training;
  training.recipe = options.recipe.value_or(training.recipe);
  training.format = options.fp8Format.value_or(training.format);
  training.margin = options.margin.value_or(training.margin);
  training.history = options.amaxHistory.value_or(training.history);
  training.algorithm = options.amaxAlgorithm.value_or(training.algorithm);
  training.epsilon = options.amaxEpsilon.value_or(training.epsilon);
  training.powerOfTwo = options.powerOfTwoScales;
  llvm::append_range(training.keepBf16, options.keepBf16);
  training.inference = options.inference;
  training.saveMinimal = options.saveMinimal;
  return training;
}

void te::buildPhase(OpPassManager &passes, Phase phase, const CompileOptions &options) {
  switch (phase) {
  case Phase::Training:
    buildTrainingPipeline(passes, getTrainingOptions(options));
    break;
  case Phase::Legalization:
    passes.addPass(createLegalizePass({options.target}));
    break;
  case Phase::Kernels:
    buildKernelPipeline(passes, {options.target, options.schedule});
    passes.addPass(createFormAttentionKernelsPass());
    break;
  case Phase::Plan:
    passes.addPass(createLowerToPlanPass({options.target, options.deterministic}));
    passes.addPass(createMergeKernelsPass());
    break;
  case Phase::Memory:
    passes.addPass(createPlanMemoryPass());
    break;
  }
}

llvm::Error te::checkOptions(const CompileOptions &options, Phase first) {
  RecipeKind recipe = options.recipe.value_or(TrainingOptions().recipe);
  auto unless = [](bool holds, StringRef need) { return holds ? "" : need; };
  StringRef fp8 = unless(recipe != RecipeKind::Bf16, "needs --recipe delayed or current");
  StringRef delayed = unless(recipe == RecipeKind::Delayed, "needs --recipe delayed");
  StringRef current = unless(recipe == RecipeKind::Current, "needs --recipe current");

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
           Use{"power-of-two-scales", options.powerOfTwoScales, current},
           Use{"keep-bf16", !options.keepBf16.empty()},
           Use{"inference", options.inference},
           Use{"save minimal", options.saveMinimal,
               unless(!options.inference, "cannot go with --inference, which saves nothing")},
           Use{"deterministic", options.deterministic, "", Phase::Plan},
           Use{"schedule", !options.schedule.empty(), "", Phase::Kernels},
       }) {
    if (use.reader < first)
      use.objection = "has no effect: the program is past the step that reads it";
    if (use.given && !use.objection.empty())
      return llvm::createStringError("--" + use.flag + " " + use.objection);
  }
  return llvm::Error::success();
}
