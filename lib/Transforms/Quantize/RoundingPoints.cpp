#include "RoundingPoints.h"

using namespace mlir;
using namespace mlir::te;

/// Whether the activation stands in norm, dense, activation, dense: a LayerNormMLP.
static bool isInsideMlp(ActivationGradOp op) {
  auto first = op.getInput().getDefiningOp<GemmOp>();
  auto second = op.getGrad().getDefiningOp<GemmOp>();
  return first && first.getLhs().getDefiningOp<NormOp>() && second &&
         second.getRole() == GemmRole::Dgrad;
}

Unrounded te::getUnroundedReaders(Value value, RecipeAttr recipe,
                                  function_ref<bool(Operation *)> isQuantizedGemm) {
  Operation *producer = value.getDefiningOp();
  if (!producer || getElementType(value.getType()).isF32())
    return {};
  RecipeKind kind = recipe.getKind();
  bool isDelayed = kind == RecipeKind::Delayed;
  // Only an amax of the whole tensor, untransformed, can be taken as the activation goes.
  bool fusesAmax = isDelayed || kind == RecipeKind::Current ||
                   (kind == RecipeKind::Nvfp4 && !recipe.getHadamard());
  // A producer can encode as it goes only if the scale is known beforehand.
  auto fusedIf = [&](bool holds) {
    return Unrounded{.amax = isDelayed && holds, .codes = isDelayed && holds};
  };

  if (isa<NormOp>(producer))
    return fusedIf(llvm::all_of(value.getUsers(), isQuantizedGemm));
  if (auto gemm = dyn_cast<GemmOp>(producer))
    return fusedIf(gemm.getQuantizedOutput() && isQuantizedGemm(gemm));
  if (isa<ActivationOp, MapOp>(producer))
    return {.amax = fusesAmax, .codes = isDelayed};
  if (auto grad = dyn_cast<ActivationGradOp>(producer)) {
    bool isPlain = !isGated(grad.getKind());
    if (kind == RecipeKind::Mxfp8)
      return {.biasGradient =
                  isPlain &&
                  llvm::any_of(value.getUsers(), llvm::IsaPred<ColumnSumOp, GroupedColumnSumOp>)};
    if (isInsideMlp(grad) && !(isPlain && isDelayed))
      return {};
    return {.amax = fusesAmax, .codes = isDelayed, .biasGradient = isPlain && isDelayed};
  }
  return {};
}
