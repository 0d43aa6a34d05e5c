// Reverse-mode differentiation: the gradients gathered so far.

#ifndef TE_LIB_TRANSFORMS_AUTODIFF_GRADIENTS_H
#define TE_LIB_TRANSFORMS_AUTODIFF_GRADIENTS_H

#include "dialects/te/Ops.h"

namespace mlir::te {

/// Gathers what the uses of each value contribute to its gradient, which has the value's type.
class Gradients {
public:
  void add(Value value, Value gradient);
  /// `gradient` belongs to the result of `slice`, and so to a part of its input.
  void addPart(SliceOp slice, Value gradient);

  /// Sums the contributions to `value`, all of whose uses must have been seen. Null if it has none.
  Value sum(ImplicitLocOpBuilder &builder, Value value);

private:
  struct Part {
    uint64_t axis;
    int64_t offset;
    Value gradient;
  };

  static Value takeDisjoint(ImplicitLocOpBuilder &builder, Type type, SmallVector<Part> &parts);

  DenseMap<Value, SmallVector<Value>> wholes;
  DenseMap<Value, SmallVector<Part>> parts;
};

/// These build te.convert and te.zeros, or the primitives that they stand for where the last
/// dimension has a run-time size. A conversion to the same type gives `value` itself.
Value createConversion(ImplicitLocOpBuilder &builder, Value value, Type element);
Value createZeros(ImplicitLocOpBuilder &builder, Type type);

} // namespace mlir::te

#endif // TE_LIB_TRANSFORMS_AUTODIFF_GRADIENTS_H
