#include "Activity.h"

#include "Differentiable.h"
#include "dialects/te/EntryPoints.h"
#include "te/Transforms/Decompose.h"

using namespace mlir;
using namespace mlir::te;

/// Integers, such as a router's choices, pass no gradient on. An op without a rule counts as
/// passing one, so that it is reported.
static bool passesGradient(OpResult result, OpOperand &operand) {
  if (auto tensor = dyn_cast<RankedTensorType>(result.getType());
      tensor && tensor.getElementType().isInteger())
    return false;
  auto op = dyn_cast<DifferentiableOpInterface>(result.getOwner());
  return !op || op.passesGradient(result, operand);
}

static bool leavesGradientToDecomposition(Operation *op) {
  return isa<CompositeOpInterface>(op) && !isa<DifferentiableOpInterface>(op) &&
         !op->hasTrait<NoGradient>();
}

/// The values that depend on a target.
static DenseSet<Value> findVaried(Block &forward, ArrayRef<BlockArgument> targets) {
  DenseSet<Value> varied(targets.begin(), targets.end());
  auto isVaried = [&](Value value) { return varied.contains(value); };
  decomposeIf(forward, [&](Operation *op) {
    if (leavesGradientToDecomposition(op) && llvm::any_of(op->getOperands(), isVaried))
      return true;
    for (OpResult result : op->getResults())
      if (llvm::any_of(op->getOpOperands(), [&](OpOperand &operand) {
            return isVaried(operand.get()) && passesGradient(result, operand);
          }))
        varied.insert(result);
    return false;
  });
  return varied;
}

static LogicalResult verifyDifferentiable(Operation *op, const Activity &activity) {
  if (auto differentiable = dyn_cast<DifferentiableOpInterface>(op))
    return differentiable.verifyDifferentiable(activity);
  if (!isa_and_present<TEDialect>(op->getDialect()))
    return emitForeignOpError(op);
  if (isa<DenseOp, GroupedDenseOp>(op))
    return op->emitOpError() << "must be lowered before it is differentiated; run te-lower-dense";
  return op->emitOpError() << "has no gradient; compile with --inference, or mark the arguments "
                              "that it depends on te.frozen";
}

FailureOr<Activity> Activity::analyze(Block &forward, ArrayRef<BlockArgument> targets) {
  DenseSet<Value> varied = findVaried(forward, targets);
  Activity activity;
  for (Value result : forward.getTerminator()->getOperands())
    if (varied.contains(result))
      activity.active.insert(result);
  for (Operation &op : llvm::reverse(forward)) {
    auto results = llvm::filter_to_vector(op.getResults(),
                                          [&](Value result) { return activity.isActive(result); });
    if (!results.empty())
      activity.ops.push_back(&op);
    for (OpResult result : results)
      for (OpOperand &operand : op.getOpOperands())
        if (varied.contains(operand.get()) && passesGradient(result, operand))
          activity.active.insert(operand.get());
  }
  for (Operation *op : llvm::reverse(activity.ops))
    if (failed(verifyDifferentiable(op, activity)))
      return failure();
  return activity;
}
