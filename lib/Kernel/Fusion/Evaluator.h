// Decomposes te ops into tile primitives, on demand, for one rectangle of their results.

#ifndef TE_LIB_KERNEL_FUSION_EVALUATOR_H
#define TE_LIB_KERNEL_FUSION_EVALUATOR_H

#include "Formulas.h"
#include "Fusion.h"
#include "Slots.h"
#include "lib/Kernel/CallBuilder.h"

namespace mlir::te::kernel {

/// Where a tile program's first row and column lie in a matrix.
struct Corner {
  int64_t row = 0, column = 0;
};

class Evaluator {
public:
  /// Appends to the body of a tile program, or to a transposed one for scalars.
  Evaluator(Block *body, CallBuilder &call, Slots &slots, const Scope &scope,
            const ProgramDims &dims)
      : builder(OpBuilder::atBlockEnd(body)), call(call), slots(slots), scope(scope), dims(dims) {}

  OpBuilder &getBuilder() { return builder; }

  /// The first result of `op`, before it is rounded to its type.
  Tile getUnrounded(Operation *op, Corner corner);

  /// Computed and rounded, or loaded.
  Tile getOperand(OpOperand &operand, Corner corner = {});

  /// The one scale or amax of the whole matrix, or that of the tile program's group.
  Tile getScale(OpOperand &operand);

  /// The stored scale of a slot, and the newest entry of its history if it has one.
  std::pair<Tile, Tile> loadSlot(ReadScaleOp op);

  NormGradients getNormGradients(NormGradOp op, Corner corner);
  RowStatistics getStatistics(NormOp op, Corner corner);

  /// One of the FP32 numbers that follow a quantized value's codes.
  Tile loadScalar(Value quantized, QuantizedPart part);
  Tile loadBlockScales(Value quantized, Corner corner);

  /// The scale array of a type, for a tile program that starts at `corner`.
  ScaleArrayAttr getScaleArray(QuantizedType type, Corner corner);

private:
  Tile load(Value value, int64_t offset, int64_t rowStride, int64_t columnStride,
            bool periodic = false);
  Tile loadUniform(Value buffer, int64_t offset, int64_t groupStride);
  Tile loadAffine(Value vector, bool zeroCentered, std::optional<int64_t> column = {});

  Tile evaluate(ZerosOp op, Corner corner);
  Tile evaluate(ReadScaleOp op, Corner corner);
  Tile evaluate(ComputeScaleOp op, Corner corner);
  Tile evaluate(GlobalScaleOp op, Corner corner);
  Tile evaluate(ConvertOp op, Corner corner);
  Tile evaluate(CopyOp op, Corner corner);
  Tile evaluate(ConcatOp op, Corner corner);
  Tile evaluate(DequantizeOp op, Corner corner);
  Tile evaluate(PermuteOp op, Corner corner);
  Tile evaluate(AddOp op, Corner corner);
  Tile evaluate(DropoutOp op, Corner corner);
  Tile evaluate(RopeOp op, Corner corner);
  Tile evaluate(NormOp op, Corner corner);
  Tile evaluate(NormGradOp op, Corner corner);
  Tile evaluate(ActivationOp op, Corner corner);
  Tile evaluate(ActivationGradOp op, Corner corner);

  OpBuilder builder;
  CallBuilder &call;
  Slots &slots;
  const Scope &scope;
  const ProgramDims &dims;
  DenseMap<std::tuple<Operation *, int64_t, int64_t>, Tile> known;
};

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_FUSION_EVALUATOR_H
