// Reverse-mode differentiation: the gradients gathered so far, and each op's rule.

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

/// Fails, with a diagnostic, unless backpropagate knows `op`.
LogicalResult checkDifferentiable(Operation *op);

/// Given the gradient of `result`, adds to those of the operands of its op. The new
/// ops use the operands and results of that op directly.
void backpropagate(ImplicitLocOpBuilder &builder, OpResult result, Value gradient,
                   Gradients &gradients);

} // namespace mlir::te

#endif // TE_LIB_TRANSFORMS_AUTODIFF_GRADIENTS_H
