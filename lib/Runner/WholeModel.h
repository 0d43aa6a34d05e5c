// What te-run knows of a program that was imported with --whole-model.

#ifndef TE_LIB_RUNNER_WHOLEMODEL_H
#define TE_LIB_RUNNER_WHOLEMODEL_H

#include "RunOptions.h"

namespace mlir::te::runner {

/// It goes by the names of tensors, so an artifact or a dump of a model is one too.
struct WholeModel {
  static std::optional<WholeModel> find(const Program &program);

  /// Refuses the flags that this model cannot follow.
  llvm::Error checkFlags(const RunOptions &options) const;

  /// Refuses tokens and labels outside the vocabulary, and a negative count of updates.
  llvm::Error checkValue(const ProgramTensor &tensor, const Tensor &value) const;

  /// 1 for the gradient of the loss, and for a master copy its parameter, which is among `known`.
  static std::optional<Tensor> getDefault(const ProgramTensor &tensor,
                                          const interpreter::TensorMap &known);

  int64_t vocabulary;
  const ProgramTensor *embedding, *tokens;
  /// These are null under --inference.
  const ProgramTensor *labels, *loss;
  /// These are null without an optimizer.
  const ProgramTensor *learningRate, *gradientNorm, *updates;
  /// It is null unless gradients are accumulated.
  const ProgramTensor *microbatch;
};

} // namespace mlir::te::runner

#endif // TE_LIB_RUNNER_WHOLEMODEL_H
