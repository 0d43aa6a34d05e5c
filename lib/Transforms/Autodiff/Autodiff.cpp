#include "Differentiable.h"
#include "JoinedStep.h"
#include "dialects/te/Ranks.h"
#include "lib/Transforms/Quantize/Transfers.h"
#include "te/Transforms/EntryValues.h"
#include "te/Transforms/Passes.h"

namespace mlir::te {
#define GEN_PASS_DEF_AUTODIFFPASS
#include "te/Transforms/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;

/// The arguments whose gradients are asked for.
static SmallVector<BlockArgument> getTargets(func::FuncOp forward) {
  SmallVector<BlockArgument> targets;
  for (BlockArgument argument : forward.getArguments()) {
    EntryValue entryValue = getEntryValue(argument);
    if (isFloatTensor(entryValue.type) &&
        (entryValue.role == Role::Input || entryValue.role == Role::Parameter) &&
        !forward.getArgAttr(argument.getArgNumber(), kFrozenAttr))
      targets.push_back(argument);
  }
  return targets;
}

/// The same gradient in FP32: without its last rounding, where its producer can give that.
static Value widen(ImplicitLocOpBuilder &builder, Value gradient) {
  Type wide = withElementType(gradient.getType(), builder.getF32Type());
  if (auto convert = gradient.getDefiningOp<ConvertOp>())
    return widen(builder, convert.getInput());
  if (auto sum = gradient.getDefiningOp<AllReduceOp>())
    return AllReduceOp::create(builder, wide, sum.getKind(), widen(builder, sum.getInput()),
                               sum.getRanks());
  Operation *producer = gradient.getDefiningOp();
  if (!isa_and_present<GemmOp, ColumnSumOp, GroupedGemmOp, GroupedColumnSumOp, MapOp, ReduceOp,
                       ScatterAddRowsOp>(producer))
    return createConversion(builder, gradient, builder.getF32Type());
  Value copy =
      OpBuilder(producer).clone(*producer)->getResult(cast<OpResult>(gradient).getResultNumber());
  copy.setType(wide);
  return copy;
}

static void buildBackward(func::FuncOp forward, func::FuncOp backward,
                          ArrayRef<BlockArgument> targets, const Activity &activity,
                          ArrayRef<std::string> fp32Gradients) {
  Gradients gradients;
  for (auto [index, value] : llvm::enumerate(forward.front().getTerminator()->getOperands()))
    if (EntryValue entryValue = getEntryResult(forward, index);
        entryValue.role == Role::Output && isFloatTensor(entryValue.type)) {
      BlockArgument gradient =
          addArgument(backward, entryValue.type, getGradientName(entryValue), Role::OutputGradient);
      if (Attribute sharding = forward.getResultAttr(index, kShardingAttr))
        backward.setArgAttr(gradient.getArgNumber(), kShardingAttr, sharding);
      gradients.add(value, gradient);
    }

  ImplicitLocOpBuilder builder(forward.getLoc(), backward.front().getTerminator());
  for (Operation *op : activity.getOps())
    backpropagate(builder, op, activity, gradients);
  NewEntryValues entryValues(backward);
  for (BlockArgument target : targets) {
    builder.setLoc(target.getLoc());
    Value gradient = gradients.sum(builder, target);
    if (!gradient)
      gradient = createZeros(builder, target.getType());
    if (llvm::is_contained(fp32Gradients, getEntryValue(target).name.getValue()))
      gradient = widen(builder, gradient);
    entryValues.addResult(gradient, getGradientName(getEntryValue(target)), Role::Gradient,
                          forward.getArgAttr(target.getArgNumber(), kShardingAttr));
  }
}

static LogicalResult differentiate(ModuleOp module, ArrayRef<std::string> fp32Gradients) {
  if (failed(verifyProgram(module)))
    return failure();
  if (Operation *backward = module.lookupSymbol(kBackwardEntry)) {
    eraseFanOuts(module);
    if (fp32Gradients.empty())
      return success();
    return backward->emitError("fp32-gradients has no effect on a program that has a @backward");
  }

  auto forward = module.lookupSymbol<func::FuncOp>(kForwardEntry);
  SmallVector<BlockArgument> targets = getTargets(forward);
  if (targets.empty())
    return forward.emitError() << "no input or parameter of @forward wants a gradient; compile "
                                  "with --inference, or remove a te.frozen";
  for (StringRef name : fp32Gradients)
    if (llvm::none_of(targets,
                      [&](BlockArgument target) { return getEntryValue(target).name == name; }))
      return forward.emitError() << "fp32-gradients names '" << name
                                 << "', which is no argument of @forward that wants a gradient";
  eraseDeadOps(forward);
  FailureOr<Activity> activity = Activity::analyze(forward.front(), targets);
  if (failed(activity))
    return failure();

  func::FuncOp backward = createEntry(module, kBackwardEntry, forward.getLoc());
  {
    JoinedStep step(module);
    buildBackward(forward, backward, targets, *activity, fp32Gradients);
    eraseFanOuts(module);
  }
  // The new entry values may have taken a name that was in use.
  return verifyProgram(module);
}

namespace {
struct Autodiff : te::impl::AutodiffPassBase<Autodiff> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(differentiate(getOperation(), *fp32Gradients)))
      signalPassFailure();
  }
};
} // namespace
