#include "RefreshWeights.h"

#include "mlir/IR/IRMapping.h"
#include "te/Transforms/EntryValues.h"

using namespace mlir;
using namespace mlir::te;

static void refreshWeights(func::FuncOp preparation, func::FuncOp update) {
  Operation *end = update.front().getTerminator();
  DenseMap<StringAttr, unsigned> results;
  for (OpOperand &returned : end->getOpOperands())
    results[getReturnedValue(returned).name] = returned.getOperandNumber();
  auto isLeftAlone = [&](BlockArgument argument) {
    EntryValue value = getEntryValue(argument);
    return value.role == Role::Parameter && !results.contains(value.name);
  };
  if (llvm::any_of(preparation.getArguments(), isLeftAlone))
    return;

  // What each tensor holds when the entry point ends.
  DenseMap<StringAttr, Value> latest;
  for (BlockArgument argument : update.getArguments())
    latest[getEntryValue(argument).name] = argument;
  for (auto [name, index] : results)
    latest[name] = end->getOperand(index);

  NewEntryValues entryValues(update);
  IRMapping copies;
  for (BlockArgument argument : preparation.getArguments()) {
    Value value = latest.lookup(getEntryValue(argument).name);
    if (!value)
      value = entryValues.addArgument(argument.getType(),
                                      preparation.getArgAttrDict(argument.getArgNumber()));
    copies.map(argument, value);
  }
  OpBuilder builder(end);
  for (Operation &op : preparation.front().without_terminator())
    builder.clone(op, copies);
  for (OpOperand &returned : preparation.front().getTerminator()->getOpOperands()) {
    Value value = copies.lookup(returned.get());
    if (auto known = results.find(getReturnedValue(returned).name); known != results.end())
      end->setOperand(known->second, value);
    else
      entryValues.addResult(value, preparation.getResultAttrDict(returned.getOperandNumber()));
  }
}

void te::refreshWeightsInUpdates(func::FuncOp preparation) {
  auto isParameter = [](BlockArgument argument) {
    return getEntryValue(argument).role == Role::Parameter;
  };
  if (llvm::none_of(preparation.getArguments(), isParameter))
    return;
  for (auto entry : preparation->getParentOfType<ModuleOp>().getOps<func::FuncOp>())
    if (isDeclaredEntryPoint(entry))
      refreshWeights(preparation, entry);
}
