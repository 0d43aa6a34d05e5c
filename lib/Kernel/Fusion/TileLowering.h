// Decomposes te ops into tile primitives, on demand, for one rectangle of their results.

#ifndef TE_LIB_KERNEL_FUSION_TILELOWERING_H
#define TE_LIB_KERNEL_FUSION_TILELOWERING_H

#include "Formulas.h"
#include "Fusion.h"
#include "Slots.h"
#include "lib/Kernel/CallBuilder.h"

namespace mlir::te::kernel {

/// Where a tile program's first row and column lie in a matrix.
struct TileOffset {
  int64_t row = 0, column = 0;
};

class TileLowering {
public:
  /// Appends to the body of a tile program, or to a transposed one for scalars.
  TileLowering(Block *body, CallBuilder &call, Slots &slots, const Scope &scope,
               const ProgramDims &dims)
      : builder(OpBuilder::atBlockEnd(body)), call(call), slots(slots), scope(scope), dims(dims) {}

  OpBuilder &getBuilder() { return builder; }

  /// The first result of `op`, before it is rounded to its type.
  Tile getUnrounded(Operation *op, TileOffset offset);

  /// Computed and rounded, or loaded.
  Tile getOperand(OpOperand &operand, TileOffset offset = {});

  /// The one scale or amax of the whole matrix, or that of the tile program's group.
  Tile getScale(OpOperand &operand);

  /// The stored scale of a slot, and the newest entry of its history if it has one.
  std::pair<Tile, Tile> loadSlot(ReadScaleOp op);

  NormGradients getNormGradients(NormGradOp op, TileOffset offset);
  RowStatistics getStatistics(NormOp op, TileOffset offset);

  /// One of the FP32 numbers that follow a quantized value's codes.
  Tile loadScalar(Value quantized, QuantizedPart part);
  Tile loadBlockScales(Value quantized, TileOffset offset);

  /// The scale array of a type, for a tile program that starts at `offset`.
  ScaleArrayAttr getScaleArray(QuantizedType type, TileOffset offset);

private:
  Tile load(Value value, int64_t offset, int64_t rowStride, int64_t columnStride,
            bool periodic = false);
  Tile loadUniform(Value buffer, int64_t offset, int64_t groupStride);
  Tile loadAffine(Value vector, bool zeroCentered, std::optional<int64_t> column = {});

  Tile lower(ZerosOp op, TileOffset offset);
  Tile lower(ReadScaleOp op, TileOffset offset);
  Tile lower(ComputeScaleOp op, TileOffset offset);
  Tile lower(GlobalScaleOp op, TileOffset offset);
  Tile lower(ConvertOp op, TileOffset offset);
  Tile lower(CopyOp op, TileOffset offset);
  Tile lower(ConcatOp op, TileOffset offset);
  Tile lower(DequantizeOp op, TileOffset offset);
  Tile lower(PermuteOp op, TileOffset offset);
  Tile lower(AddOp op, TileOffset offset);
  Tile lower(DropoutOp op, TileOffset offset);
  Tile lower(RopeOp op, TileOffset offset);
  Tile lower(NormOp op, TileOffset offset);
  Tile lower(NormGradOp op, TileOffset offset);
  Tile lower(ActivationOp op, TileOffset offset);
  Tile lower(ActivationGradOp op, TileOffset offset);

  OpBuilder builder;
  CallBuilder &call;
  Slots &slots;
  const Scope &scope;
  const ProgramDims &dims;
  DenseMap<std::tuple<Operation *, int64_t, int64_t>, Tile> known;
};

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_FUSION_TILELOWERING_H
