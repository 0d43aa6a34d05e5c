// What cuDNN makes of a te.attention or te.attention_grad.

#ifndef TE_LIB_KERNEL_ATTENTION_CUDNN_H
#define TE_LIB_KERNEL_ATTENTION_CUDNN_H

#include "dialects/kernel/Annotations.h"
#include "dialects/te/Attention.h"
#include "runtime/format/Libraries.h"
#include "te/Target/Target.h"

namespace mlir::te {

template <class Op>
::te::format::AttentionProblem describeForCudnn(Op op, bool deterministic) {
  AttentionConfigAttr config = op.getConfig();
  AttentionShape shape(op);
  return {.sixteenBit = !getElementType(op.getQuery().getType()).isF32(),
          .batch = shape.batch.bound,
          .queryLength = shape.queries.bound,
          .keyLength = shape.keys.bound,
          .heads = config.getHeads(),
          .kvHeads = config.getKvHeads(),
          .headDim = shape.keySize,
          .valueDim = shape.valueSize,
          .windowLeft = config.getWindowLeft(),
          .windowRight = config.getRightReach(),
          .bottomRight = config.getBottomRight(),
          .dropout = config.getDropoutRate() > 0,
          .deterministic = deterministic};
}

/// What keeps an op from cuDNN at any size and on any target, or nothing.
template <class Op>
StringRef findFeatureBeyondCudnn(Op op) {
  if (auto reason = op->template getAttrOfType<StringAttr>(kNotCudnnAttr))
    return reason;
  if (op.getQueryOffsets())
    return "packed sequences do not go to cuDNN";
  return op.getBodies().empty() ? "" : "the regions `scores` and `mask` do not go to cuDNN";
}

/// One answer holds for both passes, which must agree on the dropout mask.
template <class Op>
std::optional<std::string> whyCudnnRefuses(Op op, const Target &target, bool deterministic) {
  if (StringRef reason = findFeatureBeyondCudnn(op); !reason.empty())
    return reason.str();
  return ::te::format::whyCudnnRefuses(describeForCudnn(op, deterministic), target.architecture);
}

} // namespace mlir::te

#endif // TE_LIB_KERNEL_ATTENTION_CUDNN_H
