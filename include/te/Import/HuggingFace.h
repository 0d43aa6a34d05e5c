// Import of a Hugging Face config.json as one decoder block, or as a whole model.

#ifndef TE_IMPORT_HUGGINGFACE_H
#define TE_IMPORT_HUGGINGFACE_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"
#include "llvm/Support/MemoryBufferRef.h"

#include <optional>

namespace mlir::te {

/// The defaults are those of torch.optim.AdamW.
struct AdamW {
  double beta1 = 0.9, beta2 = 0.999, epsilon = 1e-8, weightDecay = 0.01;
  /// Longer gradients are scaled down to this norm, unless it is 0.
  double maxGradientNorm = 1;
  /// The moments are BF16, there are no master copies, and updates are rounded stochastically.
  bool hasNarrowState = false;
  /// A step takes the mean of the gradients that another entry point has summed.
  bool accumulates = false;
  /// The backward pass takes the global norm, where it computes the gradients.
  bool takesNormFromBackward = false;
};

/// Those of te.linear_cross_entropy.
struct LossSettings {
  double labelSmoothing = 0, softcap = 0, zLoss = 0;
  std::optional<int64_t> chunkTokens;
};

struct ImportOptions {
  /// The bounds of the run-time sizes `batch` and `seq`.
  int64_t batch = 1;
  int64_t seq = 1024;
  /// If set, the block takes the offsets of up to so many documents that are packed into the batch.
  std::optional<int64_t> documents;
  /// If set, each sequence keeps the keys and values of up to so many tokens from call to call.
  std::optional<int64_t> cache;
  /// Replaces every dropout rate that the model has.
  std::optional<double> dropout;
  /// The block to import. It matters only where a model's blocks differ, and there it is required.
  std::optional<int64_t> layer;

  /// From tokens to the loss. Only then are the options below read.
  bool wholeModel = false;
  /// The model gives logits, and has no dropout unless `dropout` is set.
  bool inference = false;
  /// The output layer takes the program's recipe, and not BF16.
  bool quantizeHead = false;
  LossSettings loss;
  /// There is a second entry point for the loss, without dropout and without gradients.
  bool evaluation = false;
  /// Replaces the factor on the experts' balancing loss.
  std::optional<double> balancing;
  std::optional<AdamW> optimizer;
  /// The parameters whose gradients the optimizer takes in FP32.
  std::vector<std::string> fp32Gradients;
};

/// Builds a module whose @forward is the block or model that `config` describes, in BF16, with
/// parameters named and laid out as in the checkpoint. Loads the dialects it needs. On failure it
/// emits one error, located in the buffer, and returns null.
OwningOpRef<ModuleOp> importHuggingFaceConfig(llvm::MemoryBufferRef config,
                                              const ImportOptions &options, MLIRContext *context);

} // namespace mlir::te

#endif // TE_IMPORT_HUGGINGFACE_H
