#include "te/Driver/Registration.h"

#include "Phases.h"
#include "dialects/plan/Ops.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Transforms/Passes.h"
#include "te/Kernel/Passes.h"
#include "te/Plan/Passes.h"
#include "te/Shard/Passes.h"
#include "te/Transforms/Passes.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace mlir::te;

/// Whether `option` is read by a pass, and not by the importer or the driver.
static bool isPassOption(const OptionInfo &option) {
  return option.group != OptionGroup::Config && option.name != "dump-dir" &&
         option.name != "tuning" && option.name != "run-on";
}

/// Reads text such as "recipe=delayed inference target=sm_89".
static llvm::Error parsePipelineOptions(StringRef text, CompileOptions &options) {
  SmallVector<StringRef> words;
  llvm::SplitString(text, words);
  for (StringRef word : words) {
    auto [name, value] = word.split('=');
    if (llvm::none_of(getOptionInfos(), [&](const OptionInfo &option) {
          return option.name == name && isPassOption(option);
        }))
      return llvm::createStringError("te-pipeline has no option '" + name + "'");
    if (llvm::Error error = setOption(options, name, value))
      return error;
  }
  return checkOptions(options, Phase::Training);
}

static LogicalResult buildPipeline(OpPassManager &passes, StringRef text,
                                   function_ref<LogicalResult(const Twine &)> fail) {
  CompileOptions options;
  if (llvm::Error error = parsePipelineOptions(text, options))
    return fail(llvm::toString(std::move(error)));
  for (Phase phase : kPhases)
    buildPhase(passes, phase, options);
  return success();
}

void te::registerDialects(DialectRegistry &registry) {
  registry.insert<func::FuncDialect, TEDialect, kernel::KernelDialect, plan::PlanDialect>();
  registerGradientRules(registry);
}

void te::registerAllPasses() {
  registerCanonicalizerPass();
  registerCSEPass();
  registerSymbolDCEPass();
  registerTransformsPasses();
  registerShardPasses();
  registerKernelPasses();
  registerPlanPasses();
  registerPassPipeline("te-pipeline",
                       "Every pass from a source program to its plan. Takes te-compile's options, "
                       "as in --te-pipeline='recipe=delayed target=sm_89'",
                       buildPipeline,
                       [](auto printOptions) { printOptions(mlir::detail::PassOptions()); });
}
