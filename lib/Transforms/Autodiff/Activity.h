// Activity analysis: which values of @forward get a gradient.

#ifndef TE_LIB_TRANSFORMS_AUTODIFF_ACTIVITY_H
#define TE_LIB_TRANSFORMS_AUTODIFF_ACTIVITY_H

#include "mlir/IR/Block.h"
#include "llvm/ADT/DenseSet.h"

namespace mlir::te {

/// A value is active if a gradient can flow to it from a result, and on from it to a target.
class Activity {
public:
  /// Decomposes the composites that leave their gradient to that. Fails, with a diagnostic, if an
  /// active op has no gradient.
  static FailureOr<Activity> analyze(Block &forward, ArrayRef<BlockArgument> targets);

  bool isActive(Value value) const { return active.contains(value); }

  /// The ops that have an active result, the last one first.
  ArrayRef<Operation *> getOps() const { return ops; }

private:
  DenseSet<Value> active;
  SmallVector<Operation *> ops;
};

} // namespace mlir::te

#endif // TE_LIB_TRANSFORMS_AUTODIFF_ACTIVITY_H
