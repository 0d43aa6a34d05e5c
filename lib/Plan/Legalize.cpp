#include "te/Plan/Passes.h"

#include "LegalizeGemms.h"
#include "dialects/te/Ops.h"
#include "dialects/te/Ranks.h"
#include "dialects/te/Signature.h"
#include "mlir/IR/Dominance.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/Transforms/CSE.h"

namespace mlir::te {
#define GEN_PASS_DEF_LEGALIZEPASS
#include "te/Plan/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;

namespace {

void copyOperand(OpOperand &operand) {
  OpBuilder builder(operand.getOwner());
  Value value = operand.get();
  operand.set(CopyOp::create(builder, value.getLoc(), value.getType(), value));
}

/// Whether a library would be better off with a dense copy of the view `value`.
bool isMisaligned(Value value) {
  int64_t multiple = kLibraryAlignment / getElementBytes(getElementType(value.getType()));
  View view = resolveView(value);
  return view.offset % multiple != 0 ||
         (view.pitch % multiple != 0 && getColumns(value.getType()) % multiple == 0);
}

/// cuDNN gives padding a weight of zero, which hides no NaN. It never gets FP32.
template <class Op>
void clearPadding(Op op) {
  if (!op.getQueryLengths() || getElementType(op.getQuery().getType()).isF32())
    return;
  ImplicitLocOpBuilder builder(op.getLoc(), op);
  auto clear = [&](OpOperand &operand, Value lengths) {
    Value tokens = operand.get();
    auto cleared = tokens.getDefiningOp<ClearPaddingOp>();
    if (!cleared || cleared.getLengths() != lengths)
      operand.set(ClearPaddingOp::create(builder, tokens.getType(), tokens, lengths));
  };
  clear(op.getQueryMutable(), op.getQueryLengths());
  clear(op.getKeyMutable(), op.getKeyLengths());
  clear(op.getValueMutable(), op.getKeyLengths());
  if constexpr (std::is_same_v<Op, AttentionGradOp>)
    clear(op.getGradMutable(), op.getQueryLengths());
}

/// Copies each slice that its user cannot read where it lies.
void materializeSlices(func::FuncOp entry) {
  for (Operation &op : entry.front()) {
    auto attention = dyn_cast<AttentionGradOp>(op);
    bool isLibraryCall = isa<GemmOp, ScaledGemmOp, AttentionOp, AttentionGradOp>(op);
    for (OpOperand &operand : op.getOpOperands()) {
      Value value = operand.get();
      if (!value.getDefiningOp<SliceOp>() || !isFloatTensor(value.getType()))
        continue;
      bool mustBeDense = getRanks(&op) || isa<ReshapeOp, GroupedGemmOp, ScaledGroupedGemmOp>(op) ||
                         (attention && value == attention.getLogSumExp());
      if (mustBeDense || (isLibraryCall && isMisaligned(value)))
        copyOperand(operand);
    }
  }
}

/// The operands that `op` overwrites, in the order of the results that take their place.
SmallVector<OpOperand *, 2> getUpdatedOperands(Operation *op) {
  if (auto record = dyn_cast<RecordAmaxOp>(op))
    return {&record.getHistoryMutable()};
  if (auto update = dyn_cast<UpdateScaleOp>(op))
    return {&update.getScalesMutable(), &update.getHistoryMutable()};
  return {};
}

/// The error flags that `op` updates in place, as its last result.
OpOperand *getUpdatedFlags(Operation *op) {
  if (auto check = dyn_cast_if_present<CheckIndicesOp>(op))
    return &check.getErrorsMutable();
  auto table = dyn_cast_if_present<GroupTableOp>(op);
  return table && table.getErrors() ? &table.getErrorsMutable()[0] : nullptr;
}

/// The value in whose memory `value` lies after all updates in place.
Value getOriginal(Value value) {
  while (auto result = dyn_cast<OpResult>(value)) {
    if (OpOperand *flags = getUpdatedFlags(result.getOwner());
        flags && !isa<GroupsType>(value.getType())) {
      value = flags->get();
      continue;
    }
    auto updated = getUpdatedOperands(result.getOwner());
    if (updated.empty())
      break;
    value = updated[result.getResultNumber()]->get();
  }
  return value;
}

/// Whether result `index` is an argument of the same name, as it was or updated in place.
bool isReturnedInPlace(func::FuncOp entry, unsigned index) {
  Value result = entry.front().getTerminator()->getOperand(index);
  auto argument = dyn_cast<BlockArgument>(getOriginal(result));
  return argument && getEntryValue(argument).name == getEntryResult(entry, index).name;
}

/// Copies state that an update would otherwise overwrite while it is still wanted.
LogicalResult isolateUpdates(func::FuncOp entry) {
  DenseSet<Value> callerExpectsUpdate;
  for (OpOperand &result : entry.front().getTerminator()->getOpOperands())
    if (isReturnedInPlace(entry, result.getOperandNumber()))
      callerExpectsUpdate.insert(getOriginal(result.get()));

  for (Operation &op : entry.front()) {
    if (OpOperand *flags = getUpdatedFlags(&op);
        flags && !callerExpectsUpdate.contains(getOriginal(flags->get())))
      return op.emitOpError("updates errors in place; make them state, and return the last value");
    for (OpOperand *operand : getUpdatedOperands(&op)) {
      Value state = operand->get();
      if (callerExpectsUpdate.contains(getOriginal(state)))
        continue;
      if (isa<BlockArgument>(state) || !state.hasOneUse() || resolveView(state).source != state)
        copyOperand(*operand);
    }
  }
  return success();
}

/// Makes each result something that a command can write straight into the caller's memory.
LogicalResult isolateResults(func::FuncOp entry) {
  DenseSet<Value> returned;
  for (OpOperand &result : entry.front().getTerminator()->getOpOperands()) {
    Value value = result.get();
    if (isReturnedInPlace(entry, result.getOperandNumber()))
      continue;
    auto slice = value.getDefiningOp<SliceOp>();
    if (!slice) {
      Value source = getOriginal(resolveView(value).source);
      if (!isa<BlockArgument>(source) && returned.insert(source).second)
        continue;
    }

    // Codes and integers have no copy, and that of an amax would be a launch, so they are repeated.
    if (Operation *producer = value.getDefiningOp();
        isa_and_present<AmaxOp, QuantizeOp, BlockQuantizeOp, SwizzleOp, SwizzledScalesOp>(
            producer) ||
        (isa_and_present<RequantizeOp, RouteOp, SortByExpertOp>(producer) &&
         !isFloatTensor(value.getType()))) {
      Operation *again = OpBuilder(producer).clone(*producer);
      result.set(again->getResult(cast<OpResult>(value).getResultNumber()));
      continue;
    }
    if (!isFloatTensor(value.getType()))
      return emitError(result.getOwner()->getLoc())
             << "result " << getReturnedValue(result).name
             << " is an argument, a slice or another result, and " << value.getType()
             << " cannot be copied; return a value that is computed for it";
    if (!slice) {
      copyOperand(result);
      continue;
    }
    // With every user on the copy, the whole that was sliced can die early.
    OpBuilder builder(slice->getBlock(), std::next(slice->getIterator()));
    auto copy = CopyOp::create(builder, slice.getLoc(), value.getType(), value);
    value.replaceAllUsesExcept(copy, copy);
    returned.insert(copy);
  }
  return success();
}

struct LegalizePass : te::impl::LegalizePassBase<LegalizePass> {
  using Base::Base;

  void runOnOperation() override {
    FailureOr<Target> gpu = findTarget(target, getOperation());
    if (failed(gpu) || failed(verifyProgram(getOperation())))
      return signalPassFailure();
    for (auto entry : getOperation().getOps<func::FuncOp>()) {
      legalizeGemms(entry, *gpu);
      llvm::for_each(entry.getOps<AttentionOp>(), clearPadding<AttentionOp>);
      llvm::for_each(entry.getOps<AttentionGradOp>(), clearPadding<AttentionGradOp>);
      materializeSlices(entry);
      // GEMMs share their padded and decoded operands. The copies that follow must stay apart.
      IRRewriter rewriter(&getContext());
      DominanceInfo dominance(entry);
      eliminateCommonSubExpressions(rewriter, dominance, entry);
      if (failed(isolateUpdates(entry)) || failed(isolateResults(entry)))
        return signalPassFailure();
    }
  }
};

} // namespace
