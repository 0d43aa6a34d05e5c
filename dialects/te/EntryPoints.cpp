#include "dialects/te/EntryPoints.h"

#include "llvm/ADT/SmallVectorExtras.h"

using namespace mlir;
using namespace mlir::te;

#define GET_OP_CLASSES
#include "dialects/te/StepOps.cpp.inc"

static bool hasReservedName(func::FuncOp function) {
  return llvm::is_contained(
      {kForwardEntry, kBackwardEntry, kUpdateScalesEntry, kQuantizeWeightsEntry},
      function.getName());
}

bool te::isEntryPoint(func::FuncOp function) {
  return hasReservedName(function) || function->hasAttr(kEntryAttr);
}

bool te::isDeclaredEntryPoint(func::FuncOp function) {
  return !hasReservedName(function) && function->hasAttr(kEntryAttr);
}

LogicalResult te::emitForeignOpError(Operation *op) {
  return op->emitOpError() << "is not supported; an entry point holds only te ops, and arithmetic "
                              "goes in a te.map";
}

StringRef EntryPoint::getName() const {
  return isBackward ? StringRef(kBackwardEntry) : getFunction().getName();
}

SmallVector<BlockArgument> EntryPoint::getArguments() const {
  func::FuncOp whole = function;
  return llvm::filter_to_vector(whole.getArguments(), [&](BlockArgument argument) {
    return !boundary ||
           bool(whole.getArgAttr(argument.getArgNumber(), kBackwardAttr)) == isBackward;
  });
}

SmallVector<unsigned> EntryPoint::getResultIndices() const {
  func::FuncOp whole = function;
  return llvm::filter_to_vector(llvm::seq(whole.getNumResults()), [&](unsigned index) {
    return !boundary || bool(whole.getResultAttr(index, kBackwardAttr)) == isBackward;
  });
}

SmallVector<OpOperand *> EntryPoint::getReturned() const {
  Operation &terminator = getFunction().front().back();
  return llvm::map_to_vector(getResultIndices(),
                             [&](unsigned index) { return &terminator.getOpOperand(index); });
}

llvm::iterator_range<Block::iterator> EntryPoint::getOps() const {
  return {isBackward ? std::next(boundary->getIterator()) : getFunction().front().begin(),
          getEnd()->getIterator()};
}

Operation *EntryPoint::getEnd() const {
  return boundary && !isBackward ? boundary : &getFunction().front().back();
}

BeginBackwardOp te::findBoundary(ModuleOp module) {
  auto forward = module.lookupSymbol<func::FuncOp>(kForwardEntry);
  if (!forward)
    return nullptr;
  auto found = forward.getOps<BeginBackwardOp>();
  return found.empty() ? nullptr : *found.begin();
}

SmallVector<EntryPoint> te::getEntryPoints(ModuleOp module) {
  BeginBackwardOp boundary = findBoundary(module);
  SmallVector<EntryPoint> entries;
  for (auto function : module.getOps<func::FuncOp>()) {
    if (boundary && boundary->getParentOp() == function)
      entries.append({EntryPoint::getForward(boundary), EntryPoint::getBackward(boundary)});
    else
      entries.emplace_back(function);
  }
  return entries;
}

LogicalResult BeginBackwardOp::verify() {
  // C1
  auto function = dyn_cast<func::FuncOp>((*this)->getParentOp());
  if (!function || function.getName() != kForwardEntry || !function.getBody().hasOneBlock() ||
      !isa<func::ReturnOp>(function.front().back()) ||
      function.front().back().getNumOperands() != function.getNumResults() ||
      !llvm::hasSingleElement(function.getOps<BeginBackwardOp>()))
    return emitOpError("must stand once in a @forward of one block that returns its results");
  // C2
  EntryPoint forward = EntryPoint::getForward(*this), backward = EntryPoint::getBackward(*this);
  DenseSet<Value> later;
  later.insert_range(backward.getArguments());
  for (Operation &op : backward.getOps())
    later.insert_range(op.getResults());
  auto isLater = [&](Value value) { return later.contains(value); };
  for (Operation &op : forward.getOps())
    if (llvm::any_of(op.getOperands(), isLater))
      return op.emitOpError("uses a value of the backward pass; move it behind te.begin_backward");
  for (OpOperand *returned : forward.getReturned())
    if (isLater(returned->get()))
      return function.emitError() << "result #" << returned->getOperandNumber()
                                  << " is a value of the backward pass; mark it " << kBackwardAttr;
  return success();
}
