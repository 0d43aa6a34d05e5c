// Outputs and input gradients that a program returns in FP8.

#ifndef TE_LIB_TRANSFORMS_QUANTIZE_FP8RESULTS_H
#define TE_LIB_TRANSFORMS_QUANTIZE_FP8RESULTS_H

#include "DelayedState.h"

namespace mlir::te {

struct Fp8Result {
  /// The name of a result, which a program without that gradient lacks.
  std::string name;
  Layer layer;
  /// The tensor of the layer whose format and settings it has.
  LayerTensor like;
  /// Under delayed scaling.
  int64_t slot;
};

/// Removes each te.fp8_result, and gives its layer two more slots in `state`.
FailureOr<SmallVector<Fp8Result>> takeFp8Results(ModuleOp module, const Layers &layers,
                                                 DelayedState &state);

/// To be called once the GEMMs are quantized.
void castFp8Results(ModuleOp module, ArrayRef<Fp8Result> results, DelayedState &state);

} // namespace mlir::te

#endif // TE_LIB_TRANSFORMS_QUANTIZE_FP8RESULTS_H
