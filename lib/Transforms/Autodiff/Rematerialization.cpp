// Chooses what the backward pass computes again. Whatever else it needs is saved.

#include "Step.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"
#include "te/Transforms/EntryValues.h"
#include "llvm/ADT/SetVector.h"

using namespace mlir;
using namespace mlir::te;

/// A longer chain of repeated primitives would not be one kernel.
constexpr unsigned kLongestChain = 64;

static SmallVector<OpOperand *> getUses(EntryPoint entry) {
  SmallVector<OpOperand *> uses;
  for (Operation &op : entry.getOps())
    llvm::append_range(uses, llvm::make_pointer_range(op.getOpOperands()));
  llvm::append_range(uses, entry.getReturned());
  return uses;
}

static int64_t getBytes(Value value) {
  return llvm::sum_of(
      llvm::map_range(getStorage(value.getType()), [](const Storage &part) { return part.bytes; }));
}

/// Composites, casts and permutations are left to the policy that the user chose.
static bool isRepeatablePrimitive(Operation *op) {
  return isa<MapOp, RotateHalfOp, GatherRowsOp, RandomBitsOp>(op);
}

/// Whether `value` is a scalar, or a value for each row or column of some matrix. Saving it costs
/// next to nothing, and repeating it may cost a launch.
static bool isSmall(Value value) {
  Shape shape = getShape(value.getType());
  return shape.empty() || shape.back() == Dim{1} ||
         llvm::any_of(value.getUses(), [](OpOperand &use) {
           auto map = dyn_cast<MapOp>(use.getOwner());
           return map && map.getOperandMapping(use) != Mapping::Full;
         });
}

/// Whether the policy repeats `op` if backward has its operands.
static bool mayRepeat(Operation *op, Saving saving) {
  if (saving == Saving::Default)
    return isView(op);
  if (isa<GemmOpInterface>(op))
    return saving == Saving::WithoutProducts &&
           llvm::all_of(op->getUsers(), llvm::IsaPred<ActivationOp, ActivationGradOp>);
  return op->hasTrait<MovesData>() || op->hasTrait<Rematerializable>();
}

namespace {
class RepeatedOps {
public:
  RepeatedOps(BeginBackwardOp boundary, Saving saving);

  bool contains(Operation *op) const { return repeated.contains(op); }

private:
  /// What it would take to repeat an op.
  struct Price {
    /// The values that would have to be saved for it.
    llvm::SmallSetVector<Value, 4> saved;
    /// How many ops would be repeated one after another.
    unsigned chain = 1;
  };

  bool isNeededThroughViews(Value value) const;
  bool isAtHand(Value value) const;
  bool goesByPrice(Operation *op) const;
  Price getPrice(Operation *op) const;
  void weigh(Operation *op);
  void repeat(Operation *op);

  DenseSet<Value> needed;
  /// The arguments that backward takes again, and what data movement makes of them.
  DenseSet<Value> ofArguments;
  DenseSet<Operation *> repeated;
  /// Of the ops that cost no more to repeat than to save.
  DenseMap<Operation *, Price> prices;
};
} // namespace

/// Whether the views of `value` that backward needs hold all of it.
bool RepeatedOps::isNeededThroughViews(Value value) const {
  // Slices as (axis, begin, end).
  SmallVector<std::tuple<uint64_t, int64_t, int64_t>> ranges;
  for (Operation *user : value.getUsers()) {
    if (!isView(user) || !needed.contains(user->getResult(0)))
      continue;
    auto slice = dyn_cast<SliceOp>(user);
    if (!slice)
      return true;
    int64_t begin = slice.getOffsetAttr().getInt();
    ranges.emplace_back(slice.getAxis(), begin,
                        begin + getShape(slice.getType())[slice.getAxis()].bound);
  }
  llvm::sort(ranges);
  DenseMap<uint64_t, int64_t> coveredUpTo;
  for (auto [axis, begin, end] : ranges) {
    int64_t &covered = coveredUpTo[axis];
    if (begin <= covered)
      covered = std::max(covered, end);
    if (covered == getShape(value.getType())[axis].bound)
      return true;
  }
  return false;
}

/// Scales count as at hand: saving one costs next to nothing.
bool RepeatedOps::isAtHand(Value value) const {
  return ofArguments.contains(value) || needed.contains(value) || contains(value.getDefiningOp()) ||
         getShape(value.getType()).empty() ||
         isa_and_present<AmaxOp, ComputeScaleOp, ReadScaleOp>(value.getDefiningOp());
}

/// Primitives do, and so do the views and conversions next to them.
bool RepeatedOps::goesByPrice(Operation *op) const {
  if (isRepeatablePrimitive(op))
    return llvm::none_of(op->getResults(), isSmall);
  if (!op->hasTrait<MovesData>() || !(isView(op) || isa<CompositeOpInterface>(op)))
    return false;
  return isa<StopGradientOp>(op) || llvm::any_of(op->getUsers(), isRepeatablePrimitive) ||
         llvm::any_of(op->getOperands(),
                      [&](Value operand) { return prices.contains(operand.getDefiningOp()); });
}

RepeatedOps::Price RepeatedOps::getPrice(Operation *op) const {
  Price price;
  for (Value operand : op->getOperands()) {
    auto producer = prices.find(operand.getDefiningOp());
    if (producer != prices.end())
      price.chain = std::max(price.chain, producer->second.chain + 1);
    if (isAtHand(operand))
      continue;
    if (producer == prices.end())
      price.saved.insert(operand);
    else
      price.saved.insert_range(llvm::make_filter_range(
          producer->second.saved, [&](Value value) { return !isAtHand(value); }));
  }
  return price;
}

/// An op that backward does not need itself may still be on the way to one that it does.
void RepeatedOps::weigh(Operation *op) {
  int64_t neededBytes = 0, largest = 0;
  for (Value result : op->getResults()) {
    neededBytes += needed.contains(result) ? getBytes(result) : 0;
    largest = std::max(largest, getBytes(result));
  }
  Price price = getPrice(op);
  if (price.chain > kLongestChain ||
      llvm::sum_of(llvm::map_range(price.saved, getBytes)) > (neededBytes ? neededBytes : largest))
    return;
  prices[op] = std::move(price);
  if (neededBytes)
    repeat(op);
}

void RepeatedOps::repeat(Operation *op) {
  repeated.insert(op);
  for (Value operand : op->getOperands()) {
    if (isAtHand(operand))
      continue;
    if (prices.contains(operand.getDefiningOp()))
      repeat(operand.getDefiningOp());
    else
      needed.insert(operand);
  }
}

RepeatedOps::RepeatedOps(BeginBackwardOp boundary, Saving saving) {
  EntryPoint forward = EntryPoint::getForward(boundary);
  for (OpOperand *use : getUses(EntryPoint::getBackward(boundary)))
    needed.insert(use->get());
  for (Operation &op : llvm::reverse(forward.getOps())) {
    for (Value result : op.getResults())
      if (isNeededThroughViews(result))
        needed.insert(result);
    if (isRepeatedGather(&op) && needed.contains(op.getResult(0))) {
      needed.insert(op.getOperand(0));
      repeated.insert(&op);
    }
  }

  for (BlockArgument argument : forward.getArguments())
    if (isPassedAgain(getEntryValue(argument).role))
      ofArguments.insert(argument);
  for (Operation &op : forward.getOps()) {
    if (op.hasTrait<MovesData>() &&
        llvm::all_of(op.getOperands(), [&](Value value) { return ofArguments.contains(value); })) {
      ofArguments.insert(op.getResult(0));
      repeated.insert(&op);
      continue;
    }
    if (mayRepeat(&op, saving) &&
        llvm::all_of(op.getOperands(), [&](Value value) { return isAtHand(value); }))
      repeated.insert(&op);
    else if (goesByPrice(&op))
      weigh(&op);
  }
}

/// Points `use` at a copy of its producer, made just before its owner, if that is repeated.
static void repeatProducer(OpOperand &use, const RepeatedOps &repeated, IRMapping &copies) {
  Operation *producer = use.get().getDefiningOp();
  if (!repeated.contains(producer))
    return;
  if (!copies.contains(use.get()))
    for (OpOperand &operand : OpBuilder(use.getOwner()).clone(*producer, copies)->getOpOperands())
      repeatProducer(operand, repeated, copies);
  use.set(copies.lookup(use.get()));
}

/// Erases dead ops. A map whose results are now wanted on different sides of the boundary loses
/// the others, and so the operands that were there only for them.
static void pruneMaps(func::FuncOp step) {
  RewritePatternSet patterns(step.getContext());
  MapOp::getCanonicalizationPatterns(patterns, step.getContext());
  GreedyRewriteConfig config;
  config.enableFolding(false).enableConstantCSE(false).setRegionSimplificationLevel(
      GreedySimplifyRegionLevel::Disabled);
  // What is left after the last round only costs memory.
  (void)applyPatternsGreedily(step, std::move(patterns), config);
}

void te::rematerialize(BeginBackwardOp boundary, Saving saving) {
  EntryPoint backward = EntryPoint::getBackward(boundary);
  eraseDeadOps(backward.getFunction());
  RepeatedOps repeated(boundary, saving);
  IRMapping copies;
  for (OpOperand *use : getUses(backward))
    repeatProducer(*use, repeated, copies);
  pruneMaps(backward.getFunction());
}
