// te.ring_attention as attention, transfers and primitives.

#ifndef TE_DIALECTS_TE_DECOMPOSE_RINGATTENTION_H
#define TE_DIALECTS_TE_DECOMPOSE_RINGATTENTION_H

#include "dialects/te/Ops.h"

namespace mlir::te {

/// The steps of one op. In each, a rank's queries meet one block of keys.
class RingSteps {
public:
  /// Builds the forward pass before `op`.
  RingSteps(RingAttentionOp op, OpBuilder &outer);

  SmallVector<Value> getResults() const { return {output, logSumExp}; }

  /// The gradients of the query, the key and the value. `logSumExpGrad` may be null.
  std::array<Value, 3> differentiate(ImplicitLocOpBuilder &backward, Value grad,
                                     Value logSumExpGrad);

private:
  /// Keys and values, or their gradients.
  using Block = std::array<Value, 2>;

  /// What a step's te.attention takes beside its tokens. `sees` is null if every query meets a key.
  struct Step {
    AttentionConfigAttr config;
    Value queryLengths, keyLengths, queryOffsets, keyOffsets, sees, seed;
  };

  void planSteps(ImplicitLocOpBuilder &builder);
  Step planStep(ImplicitLocOpBuilder &builder, int64_t index);
  Block gather(ImplicitLocOpBuilder &builder);
  Block exchange(ImplicitLocOpBuilder &builder, Block block, int64_t shift);
  /// Calls `attend` with the index and the block of each step, whose transfers it builds.
  void forEachBlock(ImplicitLocOpBuilder &builder, bool isRepeated,
                    function_ref<void(int64_t, Block)> attend);

  RingAttentionOp op;
  SmallVector<Step> steps;
  /// Null unless the op gathers.
  OrderRunsOp order;
  Value output, logSumExp;
};

} // namespace mlir::te

#endif // TE_DIALECTS_TE_DECOMPOSE_RINGATTENTION_H
