// Shapes whose dimensions are fixed, or named and bounded.

#ifndef TE_DIALECTS_TE_SHAPE_H
#define TE_DIALECTS_TE_SHAPE_H

#include "dialects/te/Types.h"
#include "mlir/IR/AffineMap.h"

namespace mlir::te {

struct Dim {
  /// The size, or its bound when there is a name.
  int64_t bound;
  StringAttr name = {};

  bool isFixed() const { return !name; }
  bool operator==(const Dim &) const = default;
};

using Shape = SmallVector<Dim, 4>;

/// The shape of a tensor or quantized type. A table of groups counts as the tensor that holds it.
Shape getShape(Type type);

/// The element type of a tensor, or the format of a quantized type's codes.
Type getElementType(Type type);

RankedTensorType getTensorType(ArrayRef<Dim> shape, Type elementType);

/// A tensor or quantized type that differs from `type` only in its shape.
Type withShape(Type type, ArrayRef<Dim> shape);

/// A tensor with the shape of `type`.
RankedTensorType withElementType(Type type, Type elementType);

/// Whether `type` is a tensor of BF16, FP16 or FP32.
bool isFloatTensor(Type type);

/// Whether two shapes have equally many elements at every run-time size.
bool haveSameCount(ArrayRef<Dim> lhs, ArrayRef<Dim> rhs);

/// The number of elements at the bounds.
int64_t getMaxElements(ArrayRef<Dim> shape);

/// A type seen as a matrix: all dimensions but the last, and the last. A scalar is one by one.
Shape getRowShape(Type type);
int64_t getColumns(Type type);

inline int64_t getMaxRows(Type type) { return getMaxElements(getRowShape(type)); }

/// The run-time sizes of a whole program, in order of first appearance in its entry points. Sizes
/// derived from them are affine expressions in which symbol `i` stands for dimension `i`.
class ProgramDims {
public:
  explicit ProgramDims(Operation *module);

  ArrayRef<Dim> getDims() const { return dims; }

  /// The number of elements of `shape` at run time.
  AffineExpr getElements(ArrayRef<Dim> shape) const;

  /// From the run-time dimensions to `sizes`.
  AffineMap getMap(ArrayRef<AffineExpr> sizes) const;

  /// The value of `size` when every dimension is at its bound.
  int64_t getBound(AffineExpr size) const;

private:
  MLIRContext *context;
  Shape dims;
};

} // namespace mlir::te

#endif // TE_DIALECTS_TE_SHAPE_H
