#include "Step.h"
#include "te/Transforms/EntryValues.h"
#include "te/Transforms/Passes.h"

namespace mlir::te {
#define GEN_PASS_DEF_SPLITSTEPPASS
#include "te/Transforms/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;

/// Moves the backward pass into a function of its own, whose ops still use values of @forward.
static func::FuncOp outlineBackward(BeginBackwardOp boundary) {
  EntryPoint joined = EntryPoint::getBackward(boundary);
  func::FuncOp forward = joined.getFunction();
  func::FuncOp backward =
      createEntry(forward->getParentOfType<ModuleOp>(), kBackwardEntry, boundary.getLoc());
  backward->moveAfter(forward);
  auto ops = joined.getOps();
  for (Operation &op : ops)
    op.removeDiscardableAttr(kRepeatedAttr);
  backward.front().getOperations().splice(backward.front().begin(), forward.front().getOperations(),
                                          ops.begin(), ops.end());

  NewEntryValues entryValues(backward);
  for (OpOperand *returned : joined.getReturned())
    entryValues.addResult(returned->get(), forward.getResultAttrDict(returned->getOperandNumber()));
  for (BlockArgument argument : joined.getArguments())
    argument.replaceAllUsesWith(entryValues.addArgument(
        argument.getType(), forward.getArgAttrDict(argument.getArgNumber())));

  eraseResults(forward,
               [&](unsigned index) { return bool(forward.getResultAttr(index, kBackwardAttr)); });
  eraseArguments(forward, [&](BlockArgument argument) {
    return bool(forward.getArgAttr(argument.getArgNumber(), kBackwardAttr));
  });
  boundary.erase();
  return backward;
}

/// Makes an argument of each value of `forward` that `backward` uses.
static void passValuesOn(func::FuncOp forward, func::FuncOp backward) {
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

void te::splitStep(ModuleOp module, Saving saving) {
  BeginBackwardOp boundary = findBoundary(module);
  if (!boundary)
    return;
  auto forward = cast<func::FuncOp>(boundary->getParentOp());
  rematerialize(boundary, saving);
  passValuesOn(forward, outlineBackward(boundary));
  eraseUnreadWeights(module);
}

namespace {
struct SplitStep : te::impl::SplitStepPassBase<SplitStep> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(joinStep(getOperation())))
      return signalPassFailure();
    splitStep(getOperation(), repeatProducts ? Saving::WithoutProducts
                              : saveMinimal  ? Saving::Minimal
                                             : Saving::Default);
    // Only now is it known which parameters backward takes, and which names the saved values have.
    if (failed(verifyProgram(getOperation())))
      signalPassFailure();
  }
};
} // namespace
