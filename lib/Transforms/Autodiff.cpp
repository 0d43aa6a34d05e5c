#include "lib/Transforms/Gradients.h"
#include "lib/Transforms/JoinedStep.h"
#include "lib/Transforms/Ports.h"
#include "te/Transforms/Passes.h"

namespace mlir::te {
#define GEN_PASS_DEF_AUTODIFFPASS
#include "te/Transforms/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;

static bool isFloatTensor(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  return tensor && isa<FloatType>(tensor.getElementType());
}

static std::string getGradientName(const Port &port) { return "grad." + port.name.str(); }

/// The arguments whose gradients are asked for.
static SmallVector<BlockArgument> getTargets(func::FuncOp forward) {
  SmallVector<BlockArgument> targets;
  for (BlockArgument argument : forward.getArguments()) {
    Port port = getPort(argument);
    if (isFloatTensor(port.type) && (port.role == Role::Input || port.role == Role::Parameter) &&
        !forward.getArgAttr(argument.getArgNumber(), kFrozenAttr))
      targets.push_back(argument);
  }
  return targets;
}

/// The ops that depend on a target, in order.
static SmallVector<Operation *> getDependentOps(func::FuncOp forward,
                                                ArrayRef<BlockArgument> targets) {
  DenseSet<Value> dependent(targets.begin(), targets.end());
  SmallVector<Operation *> ops;
  for (Operation &op : forward.front().without_terminator()) {
    if (llvm::none_of(op.getOperands(), [&](Value value) { return dependent.contains(value); }))
      continue;
    ops.push_back(&op);
    dependent.insert_range(op.getResults());
  }
  return ops;
}

static void buildBackward(func::FuncOp forward, func::FuncOp backward,
                          ArrayRef<BlockArgument> targets, ArrayRef<Operation *> ops) {
  Gradients gradients;
  for (auto [index, value] : llvm::enumerate(forward.front().getTerminator()->getOperands()))
    if (Port port = getResultPort(forward, index);
        port.role == Role::Output && isFloatTensor(port.type))
      gradients.add(value,
                    addArgument(backward, port.type, getGradientName(port), Role::OutputGradient));

  ImplicitLocOpBuilder builder(forward.getLoc(), backward.front().getTerminator());
  for (Operation *op : llvm::reverse(ops)) {
    builder.setLoc(op->getLoc());
    if (Value gradient = gradients.sum(builder, op->getResult(0)))
      backpropagate(builder, op, gradient, gradients);
  }
  for (BlockArgument target : targets) {
    builder.setLoc(target.getLoc());
    Value gradient = gradients.sum(builder, target);
    addResult(backward, gradient ? gradient : ZerosOp::create(builder, target.getType()),
              getGradientName(getPort(target)), Role::Gradient);
  }
}

static LogicalResult differentiate(ModuleOp module) {
  if (failed(verifyProgram(module)))
    return failure();
  if (module.lookupSymbol(kBackwardEntry))
    return success();

  auto forward = module.lookupSymbol<func::FuncOp>(kForwardEntry);
  SmallVector<BlockArgument> targets = getTargets(forward);
  if (targets.empty())
    return forward.emitError() << "no input or parameter of @forward wants a gradient; compile "
                                  "with --inference, or remove a te.frozen";
  eraseDeadOps(forward);
  SmallVector<Operation *> ops = getDependentOps(forward, targets);
  for (Operation *op : ops)
    if (failed(checkDifferentiable(op)))
      return failure();

  func::FuncOp backward = createEntry(module, kBackwardEntry, forward.getLoc());
  {
    JoinedStep step(module);
    buildBackward(forward, backward, targets, ops);
  }
  // The new ports may have taken a name that was in use.
  return verifyProgram(module);
}

namespace {
struct Autodiff : te::impl::AutodiffPassBase<Autodiff> {
  void runOnOperation() override {
    if (failed(differentiate(getOperation())))
      signalPassFailure();
  }
};
} // namespace
