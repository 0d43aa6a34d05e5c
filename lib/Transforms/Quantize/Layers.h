// The dense layers of a program, with their recipes.

#ifndef TE_LIB_TRANSFORMS_QUANTIZE_LAYERS_H
#define TE_LIB_TRANSFORMS_QUANTIZE_LAYERS_H

#include "dialects/te/Ops.h"
#include "mlir/IR/BuiltinOps.h"
#include "llvm/ADT/MapVector.h"

namespace mlir::te {

/// The tensors that a layer quantizes, in the order of their slots.
enum class LayerTensor { Input, Weight, GradOutput };

/// What follows the layer's name in the names of slots and statistics.
StringRef getSuffix(LayerTensor tensor);

/// Null unless `op` is a GEMM of floats, to which a recipe can be applied.
inline GemmOpInterface asFloatGemm(Operation *op) {
  auto gemm = dyn_cast<GemmOpInterface>(op);
  return gemm && !gemm.isScaled() ? gemm : nullptr;
}

/// What the GEMMs with one `layer` name have in common.
struct Layer {
  RecipeAttr recipe;
  /// The weight is `[K, N]`, so that wgrad has the input on its left.
  bool hasColumnwiseWeight = false;
  /// Zero unless the layer is grouped.
  int64_t groups = 0;
  /// Its recipe or the whole program asks for Transformer Engine's bytes.
  bool isTeExact = false;

  bool isQuantized() const { return recipe.getKind() != RecipeKind::Bf16; }
  /// Whether the GEMM with that role multiplies codes.
  bool isQuantized(GemmRole role) const {
    return isQuantized() &&
           (role == GemmRole::Fprop || recipe.getBackward() == BackwardOperands::Quantized);
  }
  bool isDelayed() const { return recipe.getKind() == RecipeKind::Delayed; }
  bool isNvfp4() const { return recipe.getKind() == RecipeKind::Nvfp4; }

  /// What the left and right operands of a GEMM of this layer are.
  std::pair<LayerTensor, LayerTensor> getOperands(GemmRole role) const;
  FloatType getFormat(LayerTensor tensor) const;
  /// The type of a copy of `tensor`, which has the shape of `source`.
  QuantizedType getCopyType(LayerTensor tensor, Type source, Direction direction) const;
  APFloat getEpsilon(LayerTensor tensor) const;
  bool getPowerOfTwo(LayerTensor tensor) const;
  bool hasFastAccumulation(GemmRole role) const;
  /// NVFP4 has no code for a NaN. There an infinite amax spoils all that is decoded.
  bool castsInfinityToNan() const { return !isTeExact && !isNvfp4(); }
  /// The amax from which a cast with one scale may derive it, given the plain one. An infinity
  /// becomes a NaN by itself, and is not to change the codes of the other elements.
  Value getScalingAmax(ImplicitLocOpBuilder &builder, AmaxOp amax) const;
  /// That of current scaling.
  Value computeScale(ImplicitLocOpBuilder &builder, LayerTensor tensor, Value amax) const;
};

using Layers = llvm::MapVector<StringAttr, Layer>;

/// A layer follows `keepBf16`, else the recipe on its GEMMs, else `defaultRecipe`. If that is
/// `te_exact`, all layers are.
FailureOr<Layers> collectLayers(ModuleOp module, RecipeAttr defaultRecipe,
                                ArrayRef<std::string> keepBf16);

} // namespace mlir::te

#endif // TE_LIB_TRANSFORMS_QUANTIZE_LAYERS_H
