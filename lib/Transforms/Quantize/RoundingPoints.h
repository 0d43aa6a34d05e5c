// Whether a cast sees its producer's result before or after it is rounded. The rules reproduce
// Transformer Engine's PyTorch modules; docs/recipes.md has them as a table.

#ifndef TE_LIB_TRANSFORMS_QUANTIZE_ROUNDINGPOINTS_H
#define TE_LIB_TRANSFORMS_QUANTIZE_ROUNDINGPOINTS_H

#include "dialects/te/Ops.h"

namespace mlir::te {

/// Which readers of a result take it in FP32.
struct Unrounded {
  bool amax = false;
  bool codes = false;
  bool biasGradient = false;
};

/// For a cast of `value` under `recipe`, in a joined step whose GEMMs are not yet replaced.
Unrounded getUnroundedReaders(Value value, RecipeAttr recipe,
                              function_ref<bool(Operation *)> isQuantizedGemm);

} // namespace mlir::te

#endif // TE_LIB_TRANSFORMS_QUANTIZE_ROUNDINGPOINTS_H
