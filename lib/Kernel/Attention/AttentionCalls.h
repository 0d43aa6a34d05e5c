// What the calls of the generated and the generic attention kernels have in common.

#ifndef TE_LIB_KERNEL_ATTENTION_ATTENTIONCALLS_H
#define TE_LIB_KERNEL_ATTENTION_ATTENTIONCALLS_H

#include "dialects/kernel/Ops.h"
#include "dialects/te/Attention.h"

namespace mlir::te::kernel {

/// The operands that te.attention and te.attention_grad share.
struct AttentionOperands {
  template <class Op>
  explicit AttentionOperands(Op op)
      : config(op.getConfig()), shape(op), query(op.getQuery()), key(op.getKey()),
        value(op.getValue()), queryOffsets(op.getQueryOffsets()), keyOffsets(op.getKeyOffsets()),
        queryLengths(op.getQueryLengths()), keyLengths(op.getKeyLengths()), seed(op.getSeed()),
        captures(op.getCaptures()), scores(op.getScoreBody()) {}

  /// The members of the device library's `Config`. `index` is the type in which it counts rows.
  NamedAttrList getConstants(IntegerType index) const;

  /// Those that a kernel takes after the matrices, any of which may be null.
  std::array<Value, 5> getOptionals() const {
    return {queryOffsets, keyOffsets, queryLengths, keyLengths, seed};
  }

  /// The batch, the lengths of the queries and the keys, and the number of offsets.
  AffineMap getSizes(const ProgramDims &dims) const;

  /// The template parameters of a kernel.
  ArrayAttr getParameters(const NamedAttrList &constants) const;

  /// Gives a call the scores' function. Its last buffers must be the captures.
  void addScores(DeviceCallOp call) const;

  AttentionConfigAttr config;
  AttentionShape shape;
  Value query, key, value, queryOffsets, keyOffsets, queryLengths, keyLengths, seed;
  SmallVector<Value> captures;
  Block *scores;
};

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_ATTENTION_ATTENTIONCALLS_H
