// What the calls of the generated and the generic attention kernels have in common.

#ifndef TE_LIB_KERNEL_ATTENTION_ATTENTIONCALLS_H
#define TE_LIB_KERNEL_ATTENTION_ATTENTIONCALLS_H

#include "dialects/kernel/Ops.h"
#include "dialects/te/Attention.h"

namespace mlir::te::kernel {

/// The dimensions of a capture.
enum CaptureAxis : uint8_t { kBatchAxis, kHeadAxis, kQueryAxis, kKeyAxis };

bool variesAlong(Value capture, CaptureAxis axis);

/// The operands that te.attention and te.attention_grad share.
struct AttentionOperands {
  template <class Op>
  explicit AttentionOperands(Op op)
      : config(op.getConfig()), shape(op), query(op.getQuery()), key(op.getKey()),
        value(op.getValue()), queryOffsets(op.getQueryOffsets()), keyOffsets(op.getKeyOffsets()),
        queryLengths(op.getQueryLengths()), keyLengths(op.getKeyLengths()), seed(op.getSeed()),
        captures(op.getCaptures()), scores(op.getScoreBody()), mask(op.getMaskBody()) {
    if constexpr (std::is_same_v<Op, AttentionGradOp>)
      llvm::append_range(captureGrads, op.getCaptureGrads());
  }

  /// The members of the device library's `Config`. `index` is the type in which it counts rows.
  NamedAttrList getConstants(IntegerType index) const;

  /// Those that a kernel takes after the matrices, any of which may be null.
  std::array<Value, 5> getOptionals() const {
    return {queryOffsets, keyOffsets, queryLengths, keyLengths, seed};
  }

  /// The batch, the lengths of the queries and the keys, and the number of offsets.
  AffineMap getSizes(const ProgramDims &dims) const;

  /// At least the slots that sequences.cuh has for tiles of so many rows of `tokens`.
  AffineExpr countSlots(const ProgramDims &dims, Value tokens, int64_t tileRows) const;

  /// The template parameters of a kernel.
  ArrayAttr getParameters(const NamedAttrList &constants, ArrayRef<Attribute> others = {}) const;

  /// Gives a call one function for both regions. Its last buffers must be the captures.
  void addRegions(DeviceCallOp call) const;

  /// The FP32 terms of the gradients of the captures, as capture_grads.cuh lays them out.
  RankedTensorType getTermsType() const;

  /// The call that sums the terms of one of `captureGrads`.
  void createSumOfTerms(OpBuilder &builder, Location location, const ProgramDims &dims,
                        size_t index, Value termsBuffer, Value gradBuffer) const;

  AttentionConfigAttr config;
  AttentionShape shape;
  Value query, key, value, queryOffsets, keyOffsets, queryLengths, keyLengths, seed;
  SmallVector<Value> captures, captureGrads;
  Block *scores, *mask;
};

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_ATTENTION_ATTENTIONCALLS_H
