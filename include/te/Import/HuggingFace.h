// Import of a Hugging Face config.json as one decoder block.

#ifndef TE_IMPORT_HUGGINGFACE_H
#define TE_IMPORT_HUGGINGFACE_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"
#include "llvm/Support/MemoryBufferRef.h"

#include <optional>

namespace mlir::te {

struct ImportOptions {
  /// The bounds of the run-time sizes `batch` and `seq`.
  int64_t batch = 1;
  int64_t seq = 1024;
  /// If set, the block takes the offsets of up to so many documents that are packed into the batch.
  std::optional<int64_t> documents;
  /// Replaces every dropout rate that the model has.
  std::optional<double> dropout;
  /// The block to import. It matters only where a model's blocks differ, and there it is required.
  std::optional<int64_t> layer;
};

/// Builds a module whose @forward is the block that `config` describes, in BF16, with parameters
/// named and laid out as in the checkpoint. Loads the dialects it needs. On failure it emits one
/// error, located in the buffer, and returns null.
OwningOpRef<ModuleOp> importHuggingFaceConfig(llvm::MemoryBufferRef config,
                                              const ImportOptions &options, MLIRContext *context);

} // namespace mlir::te

#endif // TE_IMPORT_HUGGINGFACE_H
