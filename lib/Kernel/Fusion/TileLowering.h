// Lowers primitives and casts to tile primitives, on demand, for one rectangle of their results.

#ifndef TE_LIB_KERNEL_FUSION_TILELOWERING_H
#define TE_LIB_KERNEL_FUSION_TILELOWERING_H

#include "Fusion.h"
#include "Scales.h"
#include "Slots.h"
#include "lib/Kernel/CallBuilder.h"

#include <map>

namespace mlir::te::kernel {

/// Where a tile program's first row and column lie in a matrix.
struct TileOffset {
  int64_t row = 0, column = 0;
  /// How many of the tile program's columns each element of the matrix stands for. `column` counts
  /// the former.
  int64_t stretch = 1;
  /// For an operand that repeats along the rows, its columns, and otherwise 0.
  int64_t period = 0;
};

class TileLowering {
public:
  /// Appends to the body of a tile program, or to a transposed one for scalars.
  TileLowering(Block *body, CallBuilder &call, Slots &slots, const Scope &isFused,
               const ProgramDims &dims)
      : builder(OpBuilder::atBlockEnd(body)), call(call), slots(slots), isFused(isFused),
        dims(dims) {}

  OpBuilder &getBuilder() { return builder; }

  /// Before it is rounded to its type.
  Tile getUnrounded(OpResult result, TileOffset offset);

  /// Computed and rounded, or loaded.
  Tile getOperand(OpOperand &operand, TileOffset offset = {});

  /// The one scale or amax of the whole matrix, or that of the tile program's group.
  Tile getScale(OpOperand &operand);

  /// The stored scale of a slot, and the newest entry of its history if it has one.
  std::pair<Tile, Tile> loadSlot(ReadScaleOp op);

  /// One of the FP32 numbers that follow a quantized value's codes.
  Tile loadScalar(Value quantized, QuantizedPart part);
  Tile loadBlockScales(Value quantized, TileOffset offset);

  /// The scale array of a type, for a tile program that starts at `offset`.
  ScaleArrayAttr getScaleArray(QuantizedType type, TileOffset offset);

private:
  Tile load(Value value, int64_t offset, int64_t rowStride, int64_t columnStride,
            ColumnMapAttr columns = {});
  Tile loadMatrix(Value value, TileOffset offset);
  Tile loadUniform(Value buffer, int64_t offset, int64_t groupStride);
  Tile gather(Tile loaded, Value sources, ArrayRef<Dim> rows, int64_t copies, int64_t first);
  ColumnMapAttr getColumnMap(TileOffset offset);
  /// Those of the tile program.
  int64_t getOwnColumns();

  Tile lowerMap(OpResult result, TileOffset offset);
  Tile lower(ConstantOp op, TileOffset offset);
  Tile lower(IotaOp op, TileOffset offset);
  Tile lower(RandomBitsOp op, TileOffset offset);
  Tile lower(ReduceOp op, TileOffset offset);
  Tile lower(RotateHalfOp op, TileOffset offset);
  Tile lower(GatherRowsOp op, TileOffset offset);
  Tile lower(PermuteOp op, TileOffset offset);
  Tile lower(ConcatOp op, TileOffset offset);
  Tile lower(DequantizeOp op, TileOffset offset);
  Tile lower(ReadScaleOp op, TileOffset offset);
  Tile lower(ComputeScaleOp op, TileOffset offset);
  Tile lower(GlobalScaleOp op, TileOffset offset);

  OpBuilder builder;
  CallBuilder &call;
  Slots &slots;
  const Scope &isFused;
  const ProgramDims &dims;
  /// By the fields of a TileOffset: the results of ops, and the values of the bodies of maps.
  std::map<std::array<int64_t, 4>, DenseMap<Value, Tile>> known;
};

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_FUSION_TILELOWERING_H
