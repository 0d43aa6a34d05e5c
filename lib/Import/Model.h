// A whole language model, as data.

#ifndef TE_LIB_IMPORT_MODEL_H
#define TE_LIB_IMPORT_MODEL_H

#include "lib/Import/Block.h"

namespace mlir::te {

struct DecoderModel {
  int64_t vocabulary = 0;
  /// The names of two parameters. The second is empty unless positions are learned.
  StringRef embedding, positionEmbedding;
  int64_t learnedPositions = 0;
  /// Looking this token up gives the embedding no gradient.
  std::optional<int64_t> paddingToken;
  float embeddingDropout = 0;

  /// The prefix of a block is this and its number.
  StringRef blockList;
  /// They have one width, and one kind of norm and of positions.
  std::vector<DecoderBlock> blocks;

  StringRef finalNorm;
  /// Whether the output layer's weight is the embedding.
  bool isTied = false;
  /// The factor on the experts' balancing loss.
  float balancing = 0;
};

/// The result has no meaning if the file has failed.
DecoderModel readDecoderModel(const Config &config, const ImportOptions &options);

OwningOpRef<ModuleOp> buildDecoderModel(const DecoderModel &model, const ImportOptions &options,
                                        Location origin);

/// Appends an entry point that gives the loss of `model` and is not differentiated.
void addEvaluation(ModuleOp module, const DecoderModel &model, const ImportOptions &options);

/// Appends an entry point that updates every parameter of @forward.
void addOptimizerStep(ModuleOp module, const AdamW &settings, ArrayRef<std::string> fp32Gradients);

} // namespace mlir::te

#endif // TE_LIB_IMPORT_MODEL_H
