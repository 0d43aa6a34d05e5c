// Gives an attention op the heads that suit the generated kernels.

#ifndef TE_LIB_KERNEL_ATTENTION_HEADS_H
#define TE_LIB_KERNEL_ATTENTION_HEADS_H

#include "dialects/te/Attention.h"

namespace mlir::te {

/// TMA copies rows of 128 bytes.
constexpr int64_t kBoxColumns = 64;

/// The sizes of the heads in a kernel.
struct PaddedSizes {
  explicit PaddedSizes(const AttentionShape &shape);

  /// Whether the backward pass is that of backward_wide.cuh. The other needs equal sizes.
  bool isWide() const { return std::max(key, value) > 2 * kBoxColumns; }

  int64_t key, value;
};

/// Pads the operands with zeros to those sizes, and cuts the results short again.
void padHeads(AttentionOp op);
void padHeads(AttentionGradOp op);

/// Makes so many copies of each head of keys and values, and sums their gradients.
void repeatKvHeads(AttentionGradOp op, int64_t repeats);

} // namespace mlir::te

#endif // TE_LIB_KERNEL_ATTENTION_HEADS_H
