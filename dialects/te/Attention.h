// What several passes need to know of attention.

#ifndef TE_DIALECTS_TE_ATTENTION_H
#define TE_DIALECTS_TE_ATTENTION_H

#include "dialects/te/Ops.h"

namespace mlir::te {

/// Of `scores`, after the score and the two positions.
constexpr unsigned kFirstCaptureArgument = 3;

/// The arithmetic on the pairs of a query and a key that the config does not mask.
int64_t countAttentionFlops(AttentionConfigAttr config, int64_t batch, int64_t queries,
                            int64_t keys, int64_t keySize, int64_t valueSize, bool isBackward);

/// `(scores REGION)? (mask REGION)?`
ParseResult parseAttentionBodies(OpAsmParser &parser,
                                 SmallVectorImpl<std::unique_ptr<Region>> &bodies);
void printAttentionBodies(OpAsmPrinter &printer, Operation *op, MutableArrayRef<Region> bodies);

/// The sizes of a te.attention or te.attention_grad.
struct AttentionShape {
  template <class Op>
  explicit AttentionShape(Op op)
      : batch(getShape(op.getQuery().getType())[0]), queries(getShape(op.getQuery().getType())[1]),
        keys(getShape(op.getKey().getType())[1]),
        keySize(getColumns(op.getKey().getType()) / op.getConfig().getKvHeads()),
        valueSize(getColumns(op.getValue().getType()) / op.getConfig().getKvHeads()) {}

  Dim batch, queries, keys;
  int64_t keySize, valueSize;
};

} // namespace mlir::te

#endif // TE_DIALECTS_TE_ATTENTION_H
