// The names of a whole model's tensors, which the importer gives and te-run goes by.

#ifndef TE_IMPORT_MODELNAMES_H
#define TE_IMPORT_MODELNAMES_H

#include "llvm/ADT/StringRef.h"

namespace mlir::te::model {

constexpr llvm::StringLiteral kTokens = "tokens", kLabels = "labels";
constexpr llvm::StringLiteral kLoss = "loss", kLogits = "logits";
/// The label of a token that does not count towards the loss.
constexpr int32_t kIgnoredLabel = -100;

constexpr llvm::StringLiteral kLlamaEmbedding = "model.embed_tokens.weight";
constexpr llvm::StringLiteral kGpt2Embedding = "transformer.wte.weight";
constexpr llvm::StringLiteral kHeadLayer = "lm_head", kHeadWeight = "lm_head.weight";

constexpr llvm::StringLiteral kEvaluateEntry = "evaluate";
constexpr llvm::StringLiteral kOptimizerEntry = "optimizer_step";
constexpr llvm::StringLiteral kLearningRate = "learning_rate";
/// How many updates have been made.
constexpr llvm::StringLiteral kUpdates = "optimizer.step";
/// Of its stochastic rounding. The caller advances it in each step.
constexpr llvm::StringLiteral kOptimizerSeed = "optimizer.seed";
/// Before the name of a parameter: its FP32 copy.
constexpr llvm::StringLiteral kMasterPrefix = "master.";

} // namespace mlir::te::model

#endif // TE_IMPORT_MODELNAMES_H
