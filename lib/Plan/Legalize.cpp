#include "te/Plan/Passes.h"

#include "LegalizeGemms.h"
#include "dialects/kernel/Annotations.h"
#include "dialects/te/Ops.h"
#include "dialects/te/Ranks.h"
#include "dialects/te/Scalar.h"
#include "dialects/te/Signature.h"
#include "lib/Kernel/Attention/Cudnn.h"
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

/// Whether te.map takes `type`.
bool canCopy(Type type) {
  Type element = getElementType(type);
  return isFloatTensor(type) || element.isSignlessInteger(32) || element.isSignlessInteger(1);
}

void copyOperand(OpOperand &operand) {
  Value value = operand.get();
  ImplicitLocOpBuilder builder(value.getLoc(), operand.getOwner());
  if (isFloatTensor(value.getType()))
    return operand.set(CopyOp::create(builder, value.getType(), value));
  operand.set(map(builder, value.getType(), [](Scalar element) { return element; }, value)[0]);
  operand.get().getDefiningOp()->setAttr(kLabelAttr, builder.getStringAttr("copy"));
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
  if (!op.getQueryLengths() || op->hasAttr(kGeneratedAttentionAttr) ||
      !findFeatureBeyondCudnn(op).empty() || getElementType(op.getQuery().getType()).isF32())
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

/// Attention takes views only of the matrices that have a row for each token.
bool mustBeDenseForAttention(OpOperand &operand) {
  Value value = operand.get();
  if (auto forward = dyn_cast<AttentionOp>(operand.getOwner()))
    return llvm::is_contained(forward.getCaptures(), value);
  auto backward = dyn_cast<AttentionGradOp>(operand.getOwner());
  return backward && (value == backward.getLogSumExp() || value == backward.getLogSumExpGrad() ||
                      llvm::is_contained(backward.getCaptures(), value));
}

/// Copies each slice that its user cannot read where it lies.
void materializeSlices(func::FuncOp entry) {
  for (Operation &op : entry.front()) {
    bool isLibraryCall = isa<GemmOp, ScaledGemmOp, AttentionOp, AttentionGradOp>(op);
    for (OpOperand &operand : op.getOpOperands()) {
      Value value = operand.get();
      if (!value.getDefiningOp<SliceOp>() || !isFloatTensor(value.getType()))
        continue;
      bool mustBeDense = getRanks(&op) || isa<ReshapeOp, GroupedGemmOp, ScaledGroupedGemmOp>(op) ||
                         mustBeDenseForAttention(operand);
      if (mustBeDense || (isLibraryCall && isMisaligned(value)))
        copyOperand(operand);
    }
  }
}

/// The operand whose memory `result` takes, or null.
OpOperand *getTiedOperand(OpResult result) {
  auto tied = dyn_cast<TiedOpInterface>(result.getOwner());
  return tied ? tied.getTiedOperand(result) : nullptr;
}

/// Follows the updates in place of an entry point as it is now.
class Updates {
public:
  explicit Updates(func::FuncOp entry) {
    for (Operation &op : entry.front())
      for (OpResult result : op.getResults())
        if (OpOperand *operand = getTiedOperand(result))
          originals.try_emplace(result, getOriginal(operand->get()));
  }

  /// The value in whose memory `value` lies.
  Value getOriginal(Value value) const { return originals.lookup_or(value, value); }

  /// Whether a result is the argument of the same name, as it was or updated in place.
  bool isReturnedInPlace(OpOperand &result) const {
    auto argument = dyn_cast<BlockArgument>(getOriginal(result.get()));
    return argument && getEntryValue(argument).name == getReturnedValue(result).name;
  }

private:
  DenseMap<Value, Value> originals;
};

/// Copies state that an update would otherwise overwrite while it is still wanted.
void isolateUpdates(func::FuncOp entry) {
  Updates updates(entry);
  DenseSet<Value> callerExpectsUpdate;
  for (OpOperand &result : entry.front().getTerminator()->getOpOperands())
    if (updates.isReturnedInPlace(result))
      callerExpectsUpdate.insert(updates.getOriginal(result.get()));

  for (Operation &op : entry.front()) {
    for (OpOperand *operand : llvm::map_range(op.getResults(), getTiedOperand)) {
      if (!operand || callerExpectsUpdate.contains(updates.getOriginal(operand->get())))
        continue;
      Value state = operand->get();
      if (isa<BlockArgument>(state) || !state.hasOneUse() || resolveView(state).source != state)
        copyOperand(*operand);
    }
  }
}

/// Makes each result something that a command can write straight into the caller's memory.
LogicalResult isolateResults(func::FuncOp entry) {
  Updates updates(entry);
  DenseSet<Value> returned;
  for (OpOperand &result : entry.front().getTerminator()->getOpOperands()) {
    Value value = result.get();
    if (updates.isReturnedInPlace(result))
      continue;
    auto slice = value.getDefiningOp<SliceOp>();
    if (!slice) {
      Value source = updates.getOriginal(resolveView(value).source);
      if (!isa<BlockArgument>(source) && returned.insert(source).second)
        continue;
    }

    // Codes and counts have no copy, and that of an amax would be a launch, so they are repeated.
    if (Operation *producer = value.getDefiningOp();
        isa_and_present<AmaxOp, QuantizeOp, BlockQuantizeOp, SwizzleOp, SwizzledScalesOp>(
            producer) ||
        (isa_and_present<RequantizeOp>(producer) && !canCopy(value.getType()))) {
      Operation *again = OpBuilder(producer).clone(*producer);
      result.set(again->getResult(cast<OpResult>(value).getResultNumber()));
      continue;
    }
    if (!canCopy(value.getType()))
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

struct LegalizePass : mlir::te::impl::LegalizePassBase<LegalizePass> {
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
      isolateUpdates(entry);
      if (failed(isolateResults(entry)))
        return signalPassFailure();
    }
  }
};

} // namespace
