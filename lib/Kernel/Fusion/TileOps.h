// Which te ops become tile programs, and how their operands reach them.

#ifndef TE_LIB_KERNEL_FUSION_TILEOPS_H
#define TE_LIB_KERNEL_FUSION_TILEOPS_H

#include "dialects/te/Ops.h"
#include "dialects/te/Storage.h"

namespace mlir::te::kernel {

bool isTileOp(Operation *op);

/// Whether a value is stored in padded rows.
bool hasPaddedRows(Value value);

/// So cheap that each kernel that needs the result computes it.
bool isRepeatable(Operation *op);

/// Whether the op takes the operand as one number for the whole matrix, or for each group.
bool isScaleOperand(OpOperand &operand);

/// Whether the casts that use this scale find its amax themselves, in a rehearsal, if the slot is
/// cold. They then wait for nothing while it is warm.
bool isRehearsed(ReadScaleOp read);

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

/// Whether the op takes the operand element by element, rather than as a vector, scalar or table.
bool isMatrixOperand(OpOperand &operand);

/// Whether a value can pass from op to op in registers. Reductions and codes cannot.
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
