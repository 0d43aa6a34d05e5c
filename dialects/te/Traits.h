// What passes ask of an op, where the answer is the same for every op of its kind.

#ifndef TE_DIALECTS_TE_TRAITS_H
#define TE_DIALECTS_TE_TRAITS_H

#include "mlir/IR/OpDefinition.h"

namespace mlir::te {

LogicalResult verifyKnownAttributes(Operation *op);

/// Keeps a misspelt attribute from passing as a discardable one, and so from being ignored.
template <typename Op>
struct KnownAttributes : OpTrait::TraitBase<Op, KnownAttributes> {
  static LogicalResult verifyTrait(Operation *op) { return verifyKnownAttributes(op); }
};

/// The result lies in the memory of the first operand.
template <typename Op>
struct ViewLike : OpTrait::TraitBase<Op, ViewLike> {};

/// It computes nothing but a rounding, so a backward pass repeats it on inputs and parameters.
template <typename Op>
struct MovesData : OpTrait::TraitBase<Op, MovesData> {};

/// It fuses with its users, so a backward pass may repeat it instead of saving its results.
template <typename Op>
struct Rematerializable : OpTrait::TraitBase<Op, Rematerializable> {};

/// Declines DimensionMappingOpInterface: it is no tile program, and is sharded by a rule of its own
/// or not at all.
template <typename Op>
struct OpaqueDimensions : OpTrait::TraitBase<Op, OpaqueDimensions> {};

/// Declines to be differentiated.
template <typename Op>
struct NoGradient : OpTrait::TraitBase<Op, NoGradient> {};

/// How an operand or a result lines up with the matrix that its op goes over.
enum class Mapping : uint8_t {
  /// Element by element.
  Full,
  /// It has the same rows, and a column for each segment of a row.
  PerRow,
  /// It is a vector that repeats along each row.
  PerColumn,
  /// It is one number for the whole matrix, or one for each group of rows.
  Scalar,
  /// In no such way, as a seed or a table of groups.
  Opaque,
};

} // namespace mlir::te

#endif // TE_DIALECTS_TE_TRAITS_H
