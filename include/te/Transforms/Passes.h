// The passes that take a source program to its entry points, with the recipe applied.

#ifndef TE_TRANSFORMS_PASSES_H
#define TE_TRANSFORMS_PASSES_H

#include "dialects/te/Types.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace mlir::te {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "te/Transforms/Passes.h.inc"

/// Attaches to each op its gradient rule, which te-autodiff needs.
void registerGradientRules(DialectRegistry &registry);

struct TrainingOptions {
  ApplyRecipePassOptions recipe;
  /// Forward only, on weights that quantize_weights prepares.
  bool inference = false;
  /// Backward recomputes casts, norms and activations.
  bool saveMinimal = false;
  /// It recomputes those, and the GEMMs before activations.
  bool repeatProducts = false;
  /// Forward and backward both take the weights that quantize_weights prepares.
  bool reuseWeights = false;
  /// Arguments of forward whose gradients are FP32.
  SmallVector<std::string> fp32Gradients;
  /// Those whose gradients are summed over microbatches.
  SmallVector<std::string> accumulatedGradients;
  /// Entry points also return the amax and the counts of each cast.
  bool statistics = false;
};

/// What te-inline-calls does. `module` must be valid.
LogicalResult inlineCalls(ModuleOp module);

/// Adds to a module's pass manager. The result is still te ops, which the interpreter can run.
void buildTrainingPipeline(OpPassManager &pm, const TrainingOptions &options);

} // namespace mlir::te

#endif // TE_TRANSFORMS_PASSES_H
