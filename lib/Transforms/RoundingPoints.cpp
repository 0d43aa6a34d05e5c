#include "lib/Transforms/RoundingPoints.h"

using namespace mlir;
using namespace mlir::te;

/// Whether the activation stands in norm, dense, activation, dense: a LayerNormMLP.
static bool isInsideMlp(ActivationGradOp op) {
  auto first = op.getInput().getDefiningOp<GemmOp>();
  auto second = op.getGrad().getDefiningOp<GemmOp>();
  return first && first.getLhs().getDefiningOp<NormOp>() && second &&
         second.getRole() == GemmRole::Dgrad;
}

Unrounded te::getUnroundedReaders(Value value, RecipeKind recipe,
                                  function_ref<bool(Operation *)> isQuantizedGemm) {
  Operation *producer = value.getDefiningOp();
  if (!producer || getElementType(value.getType()).isF32())
    return {};
  bool isDelayed = recipe == RecipeKind::Delayed;
  // A producer can encode as it goes only if the scale is known beforehand.
  auto fusedIf = [&](bool holds) {
    return Unrounded{.amax = isDelayed && holds, .codes = isDelayed && holds};
  };

  if (isa<NormOp>(producer))
    return fusedIf(llvm::all_of(value.getUsers(), isQuantizedGemm));
  if (auto gemm = dyn_cast<GemmOp>(producer))
    return fusedIf(gemm.getQuantizedOutput() && isQuantizedGemm(gemm));
  if (isa<ActivationOp>(producer))
    return {.amax = true, .codes = isDelayed};
  if (auto grad = dyn_cast<ActivationGradOp>(producer)) {
    bool isPlainAndDelayed = isDelayed && !isGated(grad.getKind());
    if (isInsideMlp(grad) && !isPlainAndDelayed)
      return {};
    return {.amax = true, .codes = isDelayed, .biasGradient = isPlainAndDelayed};
  }
  return {};
}
