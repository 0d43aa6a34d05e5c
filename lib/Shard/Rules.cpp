// The rules of the ops that only move data.

#include "Sharder.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::shard;

namespace {
/// `layout` is that of the op's leading operand.
class Rules {
public:
  Rules(Sharder &sharder, Value input, Layout layout)
      : sharder(sharder), input(input), whole(sharder.getWholeShape(input)),
        layout(std::move(layout)) {}

  LogicalResult apply(FanOutOp op) { return sharder.define(op, layout); }
  LogicalResult apply(AllReduceOp op) { return sharder.define(op, layout); }

  LogicalResult apply(SliceOp op) {
    auto axis = int64_t(op.getAxis()), offset = int64_t(op.getOffset());
    if (failed(prepareAxis(op, axis)))
      return failure();
    if (!layout.isSplit() || layout.axis != axis)
      return sharder.define(op, layout);
    if (auto before = takeParts(layout.parts, 0, offset);
        sharder.mirrors() && before && before->size() % 2 != 0)
      return refuse(op);
    op.setOffset(offset / sharder.getSize());
    return defineInParts(op, takeParts(layout.parts, offset, getShape(op.getType())[axis].bound));
  }

  LogicalResult apply(ConcatOp op) {
    auto axis = int64_t(op.getAxis());
    if (failed(prepareAxis(op, axis)))
      return failure();
    bool alongSplit = layout.isSplit() && layout.axis == axis;
    SmallVector<int64_t> parts;
    for (OpOperand &operand : op->getOpOperands()) {
      Layout wanted = layout;
      if (alongSplit) {
        wanted = layout.withParts(sharder.getWholeShape(operand.get())[axis].bound);
        FailureOr<Layout> own =
            sharder.isFree(operand.get()) ? wanted : sharder.settle(operand.get());
        if (failed(own))
          return failure();
        if (own->isSplit() && own->axis == axis)
          wanted.parts = own->parts;
        llvm::append_range(parts, wanted.parts);
      }
      if (failed(sharder.require(operand, wanted)))
        return failure();
    }
    return sharder.define(op, alongSplit ? layout.withParts(parts) : layout);
  }

  LogicalResult apply(ReshapeOp op) {
    if (layout.isWhole())
      return sharder.define(op, layout);
    if (!layout.isSplit() || layout.sorted ||
        failed(sharder.require(op.getInputMutable(), layout.inOrder())))
      return refuse(op);
    auto reshaped = reshapeSplit(layout, whole, getShape(op.getType()), sharder.getSize());
    return reshaped ? sharder.define(op, *reshaped) : refuse(op);
  }

  LogicalResult apply(TransposeOp op) {
    if (layout.isWhole())
      return sharder.define(op, layout);
    if (!layout.isSplit() || layout.sorted ||
        failed(sharder.require(op.getInputMutable(), layout.inOrder())))
      return refuse(op);
    ArrayRef<int64_t> permutation = op.getPermutation();
    return sharder.define(
        op, layout.withAxis(llvm::find(permutation, layout.axis) - permutation.begin()));
  }

  // These three span another group, which was spread over earlier.

  LogicalResult apply(AllGatherOp op) {
    if (!cutsChunks())
      return sharder.define(op, layout);
    return defineInParts(op, repeatParts(layout.parts, op.getRanks().getSize()));
  }

  LogicalResult apply(ReduceScatterOp op) {
    if (!cutsChunks())
      return sharder.define(op, layout);
    return defineInParts(op, findRepeated(layout.parts, op.getRanks().getSize()));
  }

  LogicalResult apply(AllToAllOp op) {
    if (cutsChunks() && !findRepeated(layout.parts, op.getRanks().getSize()))
      return refuse(op);
    return sharder.define(op, layout);
  }

private:
  bool cutsChunks() const { return layout.isSplit() && layout.axis == 0; }

  LogicalResult refuse(Operation *op) const { return sharder.refuse(op, input); }

  LogicalResult defineInParts(Operation *op, const std::optional<SmallVector<int64_t>> &parts) {
    return parts ? sharder.define(op->getResult(0), layout.withParts(*parts)) : refuse(op);
  }

  /// Rows can be cut or joined only in their own order. Renumbers `axis` for dispatched rows.
  template <class Op>
  LogicalResult prepareAxis(Op op, int64_t axis) {
    if (axis == std::ssize(whole) - 1) {
      op.setAxis(layout.getLocalShape(whole, sharder.getSize()).size() - 1);
      return success();
    }
    layout = layout.inOrder();
    return layout.isDispatched() ? refuse(op) : sharder.require(op->getOpOperand(0), layout);
  }

  Sharder &sharder;
  Value input;
  Shape whole;
  Layout layout;
};
} // namespace

/// The operand whose layout the others follow: the first that has one of its own.
static Value getLeadingOperand(Operation *op, const Sharder &sharder) {
  for (Value operand : op->getOperands())
    if (!sharder.isFree(operand) && !sharder.isGenerated(operand))
      return operand;
  return op->getOperand(0);
}

LogicalResult shard::replicate(Operation *op, Sharder &sharder) {
  for (OpOperand &operand : op->getOpOperands())
    if (failed(sharder.require(operand, Layout())))
      return failure();
  for (Value result : op->getResults())
    if (failed(sharder.define(result, Layout())))
      return failure();
  return success();
}

LogicalResult shard::applyRule(Operation *op, Sharder &sharder) {
  if (sharder.findMapping(op))
    return applyMappedRule(op, sharder);
  return TypeSwitch<Operation *, LogicalResult>(op)
      .Case<GemmOp, AttentionOp, RouteOp, SortByExpertOp, PermuteOp, UnpermuteOp, GroupTableOp,
            GroupedGemmOp, GatherRowsOp, ScatterAddRowsOp, LinearCrossEntropyOp>(
          [&](auto known) { return applyRule(known, sharder); })
      .Case<FanOutOp, AllReduceOp, SliceOp, ConcatOp, ReshapeOp, TransposeOp, AllGatherOp,
            ReduceScatterOp, AllToAllOp>([&](auto known) {
        Value input = getLeadingOperand(op, sharder);
        FailureOr<Layout> layout = sharder.settle(input);
        return failed(layout) ? failure() : Rules(sharder, input, *layout).apply(known);
      })
      .Default([&](Operation *) { return replicate(op, sharder); });
}
