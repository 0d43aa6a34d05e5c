// DifferentiableOpInterface, and what its rules are written with.

#ifndef TE_LIB_TRANSFORMS_AUTODIFF_DIFFERENTIABLE_H
#define TE_LIB_TRANSFORMS_AUTODIFF_DIFFERENTIABLE_H

#include "Activity.h"
#include "Gradients.h"

namespace mlir::te {

/// One step of the backward pass. The ops that a rule builds use the operands and results of its op
/// directly. It may build gradients that nobody wants: those end up unused, and are erased.
struct Pullback {
  /// Adds the result of a new op to the gradient of `target`.
  template <typename Op, typename... Args>
  void derive(Value target, Args &&...args) const {
    gradients.add(target, Op::create(builder, target.getType(), std::forward<Args>(args)...));
  }

  ImplicitLocOpBuilder &builder;
  const Activity &activity;
  Gradients &gradients;
  /// The gradient of each result, or null for one that has none.
  ArrayRef<Value> grads;
  /// That of the first.
  Value grad = grads.front();
};

} // namespace mlir::te

#include "lib/Transforms/Autodiff/Differentiable.h.inc"

namespace mlir::te {

/// Applies the rule of an active op, all of whose users have had theirs applied.
void backpropagate(ImplicitLocOpBuilder &builder, Operation *op, const Activity &activity,
                   Gradients &gradients);

/// Implements the interface by the overloads for `Op` in `Rules`, which is derived from Pullback:
/// `apply`, and where they are needed the static `passesGradient` and `verify`.
template <class Rules, class Op>
struct GradientModel : DifferentiableOpInterface::ExternalModel<GradientModel<Rules, Op>, Op> {
  bool passesGradient(Operation *op, OpResult result, OpOperand &operand) const {
    if constexpr (requires { Rules::passesGradient(cast<Op>(op), result, operand); })
      return Rules::passesGradient(cast<Op>(op), result, operand);
    return true;
  }

  LogicalResult verifyDifferentiable(Operation *op, const Activity &activity) const {
    if constexpr (requires { Rules::verify(cast<Op>(op), activity); })
      return Rules::verify(cast<Op>(op), activity);
    return success();
  }

  void backpropagate(Operation *op, const Pullback &pullback) const {
    Rules{pullback}.apply(cast<Op>(op));
  }
};

template <class Rules, class... Ops>
void attachRules(MLIRContext &context) {
  (Ops::template attachInterface<GradientModel<Rules, Ops>>(context), ...);
}

void attachLayerRules(MLIRContext &context);
void attachMapRule(MLIRContext &context);
void attachPrimitiveRules(MLIRContext &context);

} // namespace mlir::te

#endif // TE_LIB_TRANSFORMS_AUTODIFF_DIFFERENTIABLE_H
