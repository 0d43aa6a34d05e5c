#include "Differentiable.h"
#include "Step.h"
#include "dialects/te/GlobalNorm.h"
#include "dialects/te/Microbatches.h"
#include "dialects/te/Ranks.h"
#include "dialects/te/Scalar.h"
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

/// Whether `value` is the result of a GEMM, or a view of one.
static bool isProduct(Value value) {
  while (isa_and_present<ReshapeOp, SliceOp>(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return isa_and_present<GemmOp, GroupedGemmOp>(value.getDefiningOp());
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
  // The weights of one joint GEMM each get a copy of its wgrad, and CSE merges those.
  if (isa_and_present<ReshapeOp, SliceOp>(producer) && isProduct(gradient)) {
    Value whole = widen(builder, producer->getOperand(0));
    Operation *view = OpBuilder(producer).clone(*producer);
    view->setOperand(0, whole);
    view->getResult(0).setType(wide);
    return view->getResult(0);
  }
  if (!isa_and_present<AddOp, GemmOp, ColumnSumOp, GroupedGemmOp, GroupedColumnSumOp, MapOp,
                       ReduceOp, ScatterAddRowsOp>(producer))
    return createConversion(builder, gradient, builder.getF32Type());
  Value copy =
      OpBuilder(producer).clone(*producer)->getResult(cast<OpResult>(gradient).getResultNumber());
  copy.setType(wide);
  return copy;
}

/// `sum + gradient`, or in the first microbatch `gradient` alone, so that no sum has to be cleared.
static Value accumulate(ImplicitLocOpBuilder builder, Value sum, Value gradient, Value microbatch) {
  // An epilogue must come right after its GEMM, and see the product in its own shape.
  if (isProduct(gradient))
    builder.setInsertionPointAfterValue(gradient);
  if (auto reshape = gradient.getDefiningOp<ReshapeOp>(); reshape && isProduct(gradient))
    gradient = reshape.getInput();
  auto add = [](Scalar old, Scalar term, Scalar index) {
    return select(isGreater(index, getIntegerBeside(index, 0)), old + term, term);
  };
  Value before = builder.createOrFold<ReshapeOp>(gradient.getType(), sum);
  Value total = map(builder, gradient.getType(), add, before, gradient, microbatch)[0];
  total.getDefiningOp()->setAttr(kLabelAttr, builder.getStringAttr("accumulate"));
  return builder.createOrFold<ReshapeOp>(sum.getType(), total);
}

static bool takes(func::FuncOp entry, StringRef name, Role role) {
  return isDeclaredEntryPoint(entry) && llvm::any_of(entry.getArguments(), [&](BlockArgument each) {
           EntryValue value = getEntryValue(each);
           return value.role == role && value.name == name;
         });
}

static bool wantsGradientNorm(ModuleOp module) {
  return llvm::any_of(module.getOps<func::FuncOp>(), [](func::FuncOp entry) {
    return takes(entry, kGradientNormName, Role::Gradient);
  });
}

namespace {
/// By the names of the arguments of @forward.
struct GradientKinds {
  /// Adds the sums that an entry point such as an optimizer takes together with their count.
  void addDeclared(ModuleOp module) {
    for (auto entry : module.getOps<func::FuncOp>()) {
      if (!takes(entry, kMicrobatchName, Role::Input))
        continue;
      for (EntryValue value : llvm::map_range(entry.getArguments(), getEntryValue)) {
        StringRef name = value.name;
        if (value.role != Role::Gradient || !name.consume_front("grad."))
          continue;
        accumulated.insert(name);
        if (getElementType(value.type).isF32())
          fp32.insert(name);
      }
    }
  }

  llvm::StringSet<> fp32, accumulated;
};
} // namespace

static DictionaryAttr getAttrs(MLIRContext *context, StringRef name, Role role,
                               Attribute sharding) {
  NamedAttrList attrs = getEntryValueAttrs(StringAttr::get(context, name), role);
  if (sharding)
    attrs.set(kShardingAttr, sharding);
  return attrs.getDictionary(context);
}

static void buildBackward(func::FuncOp forward, EntryPoint backward,
                          ArrayRef<BlockArgument> targets, const Activity &activity,
                          const GradientKinds &kinds) {
  Gradients gradients;
  NewEntryValues entryValues(backward);
  for (auto [index, value] : llvm::enumerate(forward.front().getTerminator()->getOperands()))
    if (EntryValue entryValue = getEntryResult(forward, index);
        entryValue.role == Role::Output && isFloatTensor(entryValue.type)) {
      DictionaryAttr attrs =
          getAttrs(forward.getContext(), getGradientName(entryValue), Role::OutputGradient,
                   forward.getResultAttr(index, kShardingAttr));
      gradients.add(value, entryValues.addArgument(entryValue.type, attrs));
    }

  ImplicitLocOpBuilder builder(forward.getLoc(), backward.getEnd());
  for (Operation *op : activity.getOps())
    backpropagate(builder, op, activity, gradients);
  SmallVector<Value> ofParameters;
  Value microbatch;
  for (BlockArgument target : targets) {
    builder.setLoc(target.getLoc());
    Value gradient = gradients.sum(builder, target);
    if (!gradient)
      gradient = createZeros(builder, target.getType());
    EntryValue entryValue = getEntryValue(target);
    if (kinds.fp32.contains(entryValue.name))
      gradient = widen(builder, gradient);
    DictionaryAttr attrs =
        getAttrs(forward.getContext(), getGradientName(entryValue), Role::Gradient,
                 forward.getArgAttr(target.getArgNumber(), kShardingAttr));
    if (kinds.accumulated.contains(entryValue.name)) {
      if (!microbatch)
        microbatch = entryValues.addArgument(RankedTensorType::get({}, builder.getI32Type()),
                                             kMicrobatchName, Role::Input);
      gradient = accumulate(builder, entryValues.addArgument(gradient.getType(), attrs), gradient,
                            microbatch);
    }
    entryValues.addResult(gradient, attrs);
    if (entryValue.role == Role::Parameter)
      ofParameters.push_back(gradient);
  }
  builder.setLoc(forward.getLoc());
  if (!ofParameters.empty() && wantsGradientNorm(forward->getParentOfType<ModuleOp>()))
    entryValues.addResult(buildGlobalNorm(builder, ofParameters), kGradientNormName,
                          Role::Gradient);
}

static LogicalResult differentiate(ModuleOp module, ArrayRef<std::string> fp32,
                                   ArrayRef<std::string> accumulated) {
  std::array<std::pair<StringRef, ArrayRef<std::string>>, 2> lists = {
      {{"fp32-gradients", fp32}, {"accumulated-gradients", accumulated}}};
  if (failed(joinStep(module)))
    return failure();
  auto forward = module.lookupSymbol<func::FuncOp>(kForwardEntry);
  if (!forward || findBoundary(module)) {
    eraseFanOuts(module);
    for (auto [option, names] : lists)
      if (!names.empty())
        return emitError(module.getLoc()) << option << " has no effect on a program that has "
                                          << (forward ? "a @backward" : "no @forward");
    return success();
  }

  SmallVector<BlockArgument> targets = getTargets(forward);
  if (targets.empty())
    return forward.emitError() << "no input or parameter of @forward wants a gradient; compile "
                                  "with --inference, or remove a te.frozen";
  llvm::StringSet<> targetNames;
  for (BlockArgument target : targets)
    targetNames.insert(getEntryValue(target).name);
  for (auto [option, names] : lists)
    for (StringRef name : names)
      if (!targetNames.contains(name))
        return forward.emitError() << option << " names '" << name
                                   << "', which is no argument of @forward that wants a gradient";
  GradientKinds kinds{{llvm::from_range, fp32}, {llvm::from_range, accumulated}};
  kinds.addDeclared(module);
  if (wantsGradientNorm(module) && !getRankGroups(module).empty())
    return forward.emitError() << "the backward pass of a sharded program cannot give "
                               << kGradientNormName << "; compute it where it is used";
  eraseDeadOps(forward);
  FailureOr<Activity> activity = Activity::analyze(forward.front(), targets);
  if (failed(activity))
    return failure();

  OpBuilder builder(forward.front().getTerminator());
  auto boundary = BeginBackwardOp::create(builder, forward.getLoc());
  buildBackward(forward, EntryPoint::getBackward(boundary), targets, *activity, kinds);
  eraseFanOuts(module);
  eraseDeadOps(forward);
  // The new entry values may have taken a name that was in use.
  return verifyJoinedProgram(module);
}

namespace {
struct Autodiff : te::impl::AutodiffPassBase<Autodiff> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(differentiate(getOperation(), *fp32Gradients, *accumulatedGradients)))
      signalPassFailure();
  }
};
} // namespace
