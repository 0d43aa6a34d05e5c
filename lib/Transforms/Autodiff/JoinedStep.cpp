#include "JoinedStep.h"

#include "dialects/te/Ops.h"
#include "mlir/IR/IRMapping.h"
#include "te/Transforms/EntryValues.h"

using namespace mlir;
using namespace mlir::te;

/// Whether the caller hands backward the tensor that it handed forward.
static bool isPassedAgain(Role role) {
  return llvm::is_contained({Role::Input, Role::Parameter, Role::PreparedWeight}, role);
}

/// Backward gathers again, so that a rank saves only its own chunk.
static bool isGather(Operation *op) {
  auto gather = dyn_cast<AllGatherOp>(op);
  return gather && !gather.getStart();
}

static bool movesData(Operation *op) {
  return isView(op) || isa<ConcatOp, TransposeOp, ConvertOp, CopyOp, ZerosOp>(op);
}

namespace {
/// Chooses the ops of forward that backward repeats. Whatever else it needs is saved.
class RepeatedOps {
public:
  RepeatedOps(func::FuncOp forward, func::FuncOp backward, Saving saving);

  bool contains(Operation *op) const { return repeated.contains(op); }

private:
  bool isNeededThroughViews(Value value) const;

  DenseSet<Value> needed;
  DenseSet<Operation *> repeated;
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

RepeatedOps::RepeatedOps(func::FuncOp forward, func::FuncOp backward, Saving saving) {
  for (Operation &op : backward.front())
    for (Value operand : op.getOperands())
      if (operand.getParentBlock() == &forward.front())
        needed.insert(operand);
  for (Operation &op : llvm::reverse(forward.front())) {
    for (Value result : op.getResults())
      if (isNeededThroughViews(result))
        needed.insert(result);
    if (isGather(&op) && needed.contains(op.getResult(0))) {
      needed.insert(op.getOperand(0));
      repeated.insert(&op);
    }
  }

  // `ofEntryValues` are the entry values that backward takes again, and what data movement makes of
  // them.
  DenseSet<Value> ofEntryValues;
  for (BlockArgument argument : forward.getArguments())
    if (isPassedAgain(getEntryValue(argument).role))
      ofEntryValues.insert(argument);
  auto isOfEntryValues = [&](Value value) { return ofEntryValues.contains(value); };
  // Scales count as at hand: saving one costs next to nothing.
  auto isAtHand = [&](Value value) {
    return isOfEntryValues(value) || needed.contains(value) || contains(value.getDefiningOp()) ||
           getShape(value.getType()).empty() ||
           isa_and_present<AmaxOp, ComputeScaleOp, ReadScaleOp>(value.getDefiningOp());
  };
  for (Operation &op : forward.front()) {
    if (movesData(&op) && llvm::all_of(op.getOperands(), isOfEntryValues)) {
      ofEntryValues.insert(op.getResult(0));
      repeated.insert(&op);
      continue;
    }
    bool isCheap =
        saving == Saving::Minimal
            ? movesData(&op) ||
                  isa<QuantizeOp, BlockQuantizeOp, RequantizeOp, NormOp, ActivationOp, PermuteOp>(
                      op)
            : isView(&op);
    if (isCheap && llvm::all_of(op.getOperands(), isAtHand))
      repeated.insert(&op);
  }
}

JoinedStep::JoinedStep(ModuleOp module, Saving saving)
    : forward(module.lookupSymbol<func::FuncOp>(kForwardEntry)),
      backward(module.lookupSymbol<func::FuncOp>(kBackwardEntry)), saving(saving) {
  pinEntryValueNames(forward);
  if (backward)
    join();
}

JoinedStep::~JoinedStep() {
  if (backward)
    split();
  eraseDeadOps(forward);
}

SmallVector<Operation *> JoinedStep::getAllOps() {
  SmallVector<Operation *> ops(llvm::make_pointer_range(forward.front()));
  if (backward)
    llvm::append_range(ops, llvm::make_pointer_range(backward.front()));
  return ops;
}

/// The op of `forward` that computes the same as `op` from the same operands, if there is one.
static Operation *findTwin(Operation *op, func::FuncOp forward) {
  SmallVector<Operation *> candidates =
      op->getNumOperands() > 0 ? llvm::to_vector(op->getOperand(0).getUsers())
                               : llvm::to_vector(llvm::make_pointer_range(forward.front()));
  Operation *twin = nullptr;
  for (Operation *candidate : candidates)
    if (candidate->getBlock() == &forward.front() && (!twin || candidate->isBeforeInBlock(twin)) &&
        OperationEquivalence::isEquivalentTo(op, candidate, OperationEquivalence::exactValueMatch,
                                             nullptr, OperationEquivalence::IgnoreLocations))
      twin = candidate;
  return twin;
}

void JoinedStep::join() {
  pinEntryValueNames(backward);
  DenseMap<StringAttr, Value> sources;
  for (BlockArgument argument : forward.getArguments())
    if (EntryValue entryValue = getEntryValue(argument); isPassedAgain(entryValue.role))
      sources[entryValue.name] = argument;
  for (auto [index, value] : llvm::enumerate(forward.front().getTerminator()->getOperands()))
    if (EntryValue entryValue = getEntryResult(forward, index); entryValue.role == Role::Saved)
      sources[entryValue.name] = value;

  eraseSavedResults(forward);
  eraseArguments(backward, [&](BlockArgument argument) {
    Value source = sources.lookup(getEntryValue(argument).name);
    if (source)
      argument.replaceAllUsesWith(source);
    return bool(source);
  });
  for (Operation &op : llvm::make_early_inc_range(backward.front())) {
    if (Operation *twin = movesData(&op) || isGather(&op) ? findTwin(&op, forward) : nullptr) {
      op.replaceAllUsesWith(twin);
      op.erase();
    }
  }
}

/// Points the operands of `user` at copies, made just before it, of the ops that are repeated.
static void repeatProducers(Operation *user, const RepeatedOps &repeated, IRMapping &copies) {
  for (OpOperand &operand : user->getOpOperands()) {
    Operation *producer = operand.get().getDefiningOp();
    if (!repeated.contains(producer))
      continue;
    if (!copies.contains(operand.get()))
      repeatProducers(OpBuilder(user).clone(*producer, copies), repeated, copies);
    operand.set(copies.lookup(operand.get()));
  }
}

void JoinedStep::split() {
  eraseDeadOps(backward);
  RepeatedOps repeated(forward, backward, saving);
  IRMapping copies;
  for (Operation &op : backward.front())
    repeatProducers(&op, repeated, copies);

  auto isInBackward = [&](OpOperand &use) { return use.getOwner()->getParentOp() == backward; };
  SmallVector<Value> values(forward.getArguments());
  for (Operation &op : forward.front())
    llvm::append_range(values, op.getResults());
  NewEntryValues ofForward(forward), ofBackward(backward);
  unsigned savedCount = 0;
  for (Value value : values) {
    if (llvm::none_of(value.getUses(), isInBackward))
      continue;
    auto argument = dyn_cast<BlockArgument>(value);
    Value replacement;
    if (argument && isPassedAgain(getEntryValue(argument).role)) {
      EntryValue entryValue = getEntryValue(argument);
      replacement =
          ofBackward.addArgument(entryValue.type, entryValue.name.getValue(), entryValue.role);
    } else {
      std::string name = "saved." + std::to_string(savedCount++);
      ofForward.addResult(value, name, Role::Saved);
      replacement = ofBackward.addArgument(value.getType(), name, Role::Saved);
    }
    value.replaceUsesWithIf(replacement, isInBackward);
  }
}
