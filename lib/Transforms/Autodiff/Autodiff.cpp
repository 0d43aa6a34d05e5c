#include "Differentiable.h"
#include "Step.h"
#include "dialects/te/GlobalNorm.h"
#include "dialects/te/Ranks.h"
#include "lib/Transforms/Quantize/Transfers.h"
#include "te/Transforms/EntryValues.h"
#include "te/Transforms/Passes.h"
#include "llvm/ADT/StringSet.h"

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
  if (!isa_and_present<AddOp, GemmOp, ColumnSumOp, GroupedGemmOp, GroupedColumnSumOp, MapOp,
                       ReduceOp, ScatterAddRowsOp>(producer))
    return createConversion(builder, gradient, builder.getF32Type());
  Value copy =
      OpBuilder(producer).clone(*producer)->getResult(cast<OpResult>(gradient).getResultNumber());
  copy.setType(wide);
  return copy;
}

static bool wantsGradientNorm(ModuleOp module) {
  auto isNorm = [](BlockArgument argument) {
    EntryValue value = getEntryValue(argument);
    return value.role == Role::Gradient && value.name == kGradientNormName;
  };
  return llvm::any_of(module.getOps<func::FuncOp>(), [&](func::FuncOp entry) {
    return isDeclaredEntryPoint(entry) && llvm::any_of(entry.getArguments(), isNorm);
  });
}

static void buildBackward(func::FuncOp forward, EntryPoint backward,
                          ArrayRef<BlockArgument> targets, const Activity &activity,
                          const llvm::StringSet<> &fp32Gradients) {
  Gradients gradients;
  NewEntryValues entryValues(backward);
  for (auto [index, value] : llvm::enumerate(forward.front().getTerminator()->getOperands()))
    if (EntryValue entryValue = getEntryResult(forward, index);
        entryValue.role == Role::Output && isFloatTensor(entryValue.type)) {
      NamedAttrList attrs = getEntryValueAttrs(
          StringAttr::get(forward.getContext(), getGradientName(entryValue)), Role::OutputGradient);
      if (Attribute sharding = forward.getResultAttr(index, kShardingAttr))
        attrs.set(kShardingAttr, sharding);
      gradients.add(value, entryValues.addArgument(entryValue.type,
                                                   attrs.getDictionary(forward.getContext())));
    }

  ImplicitLocOpBuilder builder(forward.getLoc(), backward.getEnd());
  for (Operation *op : activity.getOps())
    backpropagate(builder, op, activity, gradients);
  SmallVector<Value> ofParameters;
  for (BlockArgument target : targets) {
    builder.setLoc(target.getLoc());
    Value gradient = gradients.sum(builder, target);
    if (!gradient)
      gradient = createZeros(builder, target.getType());
    if (fp32Gradients.contains(getEntryValue(target).name))
      gradient = widen(builder, gradient);
    entryValues.addResult(gradient, getGradientName(getEntryValue(target)), Role::Gradient,
                          forward.getArgAttr(target.getArgNumber(), kShardingAttr));
    if (getEntryValue(target).role == Role::Parameter)
      ofParameters.push_back(gradient);
  }
  builder.setLoc(forward.getLoc());
  if (!ofParameters.empty() && wantsGradientNorm(forward->getParentOfType<ModuleOp>()))
    entryValues.addResult(buildGlobalNorm(builder, ofParameters), kGradientNormName,
                          Role::Gradient);
}

static LogicalResult differentiate(ModuleOp module, ArrayRef<std::string> fp32Gradients) {
  if (failed(joinStep(module)))
    return failure();
  auto forward = module.lookupSymbol<func::FuncOp>(kForwardEntry);
  if (!forward || findBoundary(module)) {
    eraseFanOuts(module);
    if (fp32Gradients.empty())
      return success();
    return emitError(module.getLoc()) << "fp32-gradients has no effect on a program that has "
                                      << (forward ? "a @backward" : "no @forward");
  }

  SmallVector<BlockArgument> targets = getTargets(forward);
  if (targets.empty())
    return forward.emitError() << "no input or parameter of @forward wants a gradient; compile "
                                  "with --inference, or remove a te.frozen";
  llvm::StringSet<> targetNames;
  for (BlockArgument target : targets)
    targetNames.insert(getEntryValue(target).name);
  for (StringRef name : fp32Gradients)
    if (!targetNames.contains(name))
      return forward.emitError() << "fp32-gradients names '" << name
                                 << "', which is no argument of @forward that wants a gradient";
  if (wantsGradientNorm(module) && !getRankGroups(module).empty())
    return forward.emitError() << "the backward pass of a sharded program cannot give "
                               << kGradientNormName << "; compute it where it is used";
  eraseDeadOps(forward);
  FailureOr<Activity> activity = Activity::analyze(forward.front(), targets);
  if (failed(activity))
    return failure();

  OpBuilder builder(forward.front().getTerminator());
  auto boundary = BeginBackwardOp::create(builder, forward.getLoc());
  buildBackward(forward, EntryPoint::getBackward(boundary), targets, *activity,
                llvm::StringSet<>(llvm::from_range, fp32Gradients));
  eraseFanOuts(module);
  eraseDeadOps(forward);
  // The new entry values may have taken a name that was in use.
  return verifyJoinedProgram(module);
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
