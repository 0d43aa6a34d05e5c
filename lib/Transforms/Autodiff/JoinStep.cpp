#include "Step.h"
#include "te/Transforms/EntryValues.h"

using namespace mlir;
using namespace mlir::te;

namespace {
/// Makes ops equal that compute the same from the same operands.
struct SameComputation : DenseMapInfo<Operation *> {
  static unsigned getHashValue(const Operation *op) {
    return OperationEquivalence::computeHash(
        const_cast<Operation *>(op), OperationEquivalence::directHashValue,
        OperationEquivalence::ignoreHashValue, OperationEquivalence::IgnoreLocations);
  }
  static bool isEqual(const Operation *lhs, const Operation *rhs) {
    auto isOp = [](const Operation *op) { return op != getEmptyKey() && op != getTombstoneKey(); };
    return lhs == rhs || (isOp(lhs) && isOp(rhs) &&
                          OperationEquivalence::isEquivalentTo(
                              const_cast<Operation *>(lhs), const_cast<Operation *>(rhs),
                              OperationEquivalence::IgnoreLocations));
  }
};
} // namespace

/// Backward's copies of what splitting always repeats give way to the originals. Any other copy is
/// the program's own choice, and is marked so that it stays.
static void resolveCopies(BeginBackwardOp boundary) {
  DenseSet<Operation *, SameComputation> originals;
  originals.insert_range(llvm::make_pointer_range(EntryPoint::getForward(boundary).getOps()));
  for (Operation &op : llvm::make_early_inc_range(EntryPoint::getBackward(boundary).getOps())) {
    auto original = originals.find(&op);
    if (original == originals.end())
      continue;
    if (op.hasTrait<MovesData>() || isRepeatedGather(&op)) {
      op.replaceAllUsesWith(*original);
      op.erase();
    } else {
      op.setDiscardableAttr(kRepeatedAttr, UnitAttr::get(op.getContext()));
    }
  }
}

static void join(func::FuncOp forward, func::FuncOp backward) {
  DenseMap<StringAttr, Value> sources;
  for (BlockArgument argument : forward.getArguments())
    if (EntryValue entryValue = getEntryValue(argument); isPassedAgain(entryValue.role))
      sources[entryValue.name] = argument;
  for (OpOperand *returned : EntryPoint(forward).getReturned())
    if (EntryValue entryValue = getReturnedValue(*returned); entryValue.role == Role::Saved)
      sources[entryValue.name] = returned->get();
  eraseSavedResults(forward);

  Block &step = forward.front(), &moved = backward.front();
  OpBuilder builder(step.getTerminator());
  auto boundary = BeginBackwardOp::create(builder, backward.getLoc());
  step.getOperations().splice(builder.getInsertionPoint(), moved.getOperations(), moved.begin(),
                              moved.getTerminator()->getIterator());
  {
    NewEntryValues entryValues(EntryPoint::getBackward(boundary));
    for (BlockArgument argument : moved.getArguments()) {
      Value source = sources.lookup(getEntryValue(argument).name);
      if (!source)
        source = entryValues.addArgument(argument.getType(),
                                         backward.getArgAttrDict(argument.getArgNumber()));
      argument.replaceAllUsesWith(source);
    }
    for (OpOperand &returned : moved.getTerminator()->getOpOperands())
      entryValues.addResult(returned.get(),
                            backward.getResultAttrDict(returned.getOperandNumber()));
  }
  backward.erase();
  resolveCopies(boundary);
}

LogicalResult te::joinStep(ModuleOp module) {
  if (failed(verifyJoinedProgram(module)))
    return failure();
  llvm::for_each(module.getOps<func::FuncOp>(), pinEntryValueNames);
  if (auto backward = module.lookupSymbol<func::FuncOp>(kBackwardEntry))
    join(module.lookupSymbol<func::FuncOp>(kForwardEntry), backward);
  return success();
}
