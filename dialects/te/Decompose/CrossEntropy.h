// te.linear_cross_entropy as GEMMs and primitives.

#ifndef TE_DIALECTS_TE_DECOMPOSE_CROSSENTROPY_H
#define TE_DIALECTS_TE_DECOMPOSE_CROSSENTROPY_H

#include "dialects/te/Ops.h"

namespace mlir::te {

/// The forward pass of one op, with the gradients that it makes on the way.
class ChunkedCrossEntropy {
public:
  struct Gradients {
    bool ofInput = false, ofWeight = false;
  };

  /// Builds it before `op`.
  ChunkedCrossEntropy(LinearCrossEntropyOp op, OpBuilder &outer, Gradients wanted);

  Value getLoss() const { return loss; }
  /// What is left for the backward pass, given the gradient of the loss.
  Value finishInputGradient(ImplicitLocOpBuilder &backward, Value grad);
  Value finishWeightGradient(ImplicitLocOpBuilder &backward, Value grad);

private:
  Value multiply(GemmRole role, Type result, Value lhs, Value rhs);
  /// Returns the loss of each row.
  Value addChunk(Value rows, Value targets, bool isLast);
  Value addChunks(Value targets);
  Value scale(ImplicitLocOpBuilder &backward, Value unscaled, Value grad, Type type);

  LinearCrossEntropyOp op;
  ImplicitLocOpBuilder builder;
  Gradients wanted;
  /// With rows of zeros after those of the vocabulary.
  Value weight;
  /// Of the rows that count. Null if the loss is their sum.
  Value count;
  /// Where each row lies among those of all chunks. Null if there is one chunk.
  Value places;
  Value loss, weightGradient;
  SmallVector<Value> inputGradients;
};

} // namespace mlir::te

#endif // TE_DIALECTS_TE_DECOMPOSE_CROSSENTROPY_H
