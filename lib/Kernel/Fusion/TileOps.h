// Which te ops become tile programs, and how their operands reach them.

#ifndef TE_LIB_KERNEL_FUSION_TILEOPS_H
#define TE_LIB_KERNEL_FUSION_TILEOPS_H

#include "dialects/te/Ops.h"
#include "dialects/te/Storage.h"

namespace mlir::te::kernel {

bool isTileOp(Operation *op);

/// Opaque unless the op is a tile op.
Mapping getMapping(OpOperand &operand);
Mapping getMapping(OpResult result);

/// Whether the op turns a matrix into codes, or into the amax that those need.
inline bool isCast(Operation *op) { return isa<QuantizeOp, BlockQuantizeOp, AmaxOp>(op); }

/// Whether a cast works on the transposed matrix. Square blocks with FP32 scales need not, since
/// their columnwise codes and scales are the rowwise ones.
bool needsTransposedBody(Operation *op);

/// Whether the op puts copies of one argument side by side, such as a table that serves each head.
bool isRepetition(Operation *op);

/// Whether the op makes a matrix of nothing that a kernel computes.
inline bool isGenerator(Operation *op) { return isa<ConstantOp, IotaOp>(op) || isRepetition(op); }

/// Whether a value is stored in padded rows.
bool hasPaddedRows(Value value);

/// So cheap that each kernel that needs the result computes it.
bool isRepeatable(Operation *op);

/// Whether the casts that use this scale find its amax themselves, in a rehearsal, if the slot is
/// cold. They then wait for nothing while it is warm.
bool isRehearsed(ReadScaleOp read);
bool isRehearsedAmax(OpOperand &operand);

/// The length of a vector of scales or amaxes, or 0 for a scalar.
int64_t countGroups(Value scale);

/// How an op cuts the rows of its matrix. Without a table the groups are equal.
struct RowGroups {
  int64_t count = 0;
  Value table;

  static RowGroups of(Operation *op);

  explicit operator bool() const { return count != 0; }
  bool operator==(const RowGroups &) const = default;
};

/// Whether the operand has the rows of its op's matrix.
bool isMatrixOperand(OpOperand &operand);

/// Whether a value can pass from op to op in registers. Codes cannot, nor can what is reduced
/// over rows.
bool isStreamed(Value value);

/// Looks through slices of columns, and reshapes that keep the columns.
struct Origin {
  explicit Origin(Value value);

  Value source;
  int64_t column = 0;
};

/// A value seen as a matrix. One whose last dimension varies is a single column.
struct Matrix {
  explicit Matrix(Type type);

  Shape rows;
  int64_t columns;
};

/// Where a matrix lies in memory: a View with a stride for each direction.
struct Placement {
  explicit Placement(Value value);

  int64_t at(int64_t row, int64_t column) const {
    return offset + row * rowStride + column * columnStride;
  }

  Value source;
  int64_t offset, rowStride, columnStride;
};

/// What the op is called in kernel names and reports.
std::string getShortName(Operation *op);

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_FUSION_TILEOPS_H
