// Values group by group. Casts treat each group as a tensor of its own, and a tensor that is not
// grouped as a single group.

#ifndef TE_LIB_INTERPRETER_GROUPS_H
#define TE_LIB_INTERPRETER_GROUPS_H

#include "Frame.h"

namespace mlir::te::interpreter {

struct Group {
  int64_t index, first, rows;
  /// Its first row in the storage of a grouped value.
  int64_t firstPadded;
};
using Groups = std::vector<Group>;

/// The groups of `table`. If that is null, `stacked` equal ones of `matrix`, or one if that is
/// zero.
Groups getGroups(const Frame &frame, Value table, Value matrix, int64_t stacked = 0);
/// The same for the groups that an op cuts a quantized value into.
Groups getGroups(const Frame &frame, Value table, TypedValue<QuantizedType> quantized);

/// The matrix that `group` has of a tensor.
Tensor getRows(const Tensor &tensor, const Group &group);

/// The inverse, with zeros in rows of no group.
Tensor joinRows(ArrayRef<int64_t> shape, const Groups &groups, ArrayRef<Tensor> parts);

/// One group of a quantized value.
struct Quantized {
  Tensor codes;
  float whole = 1;
  std::optional<Tensor> blocks;
};

Quantized getQuantized(const Frame &frame, Value value, const Group &group);
void setQuantized(Frame &frame, Value result, const Groups &groups, ArrayRef<Quantized> parts);

/// The type that a group of `type` has as a tensor of its own, but for the shape.
inline QuantizedType getUngrouped(QuantizedType type) { return type.withGroups(0, false); }

} // namespace mlir::te::interpreter

#endif // TE_LIB_INTERPRETER_GROUPS_H
