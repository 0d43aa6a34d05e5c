// Folders and canonicalizers. None of them adds, drops or moves a rounding.

#include "dialects/te/Ops.h"
#include "llvm/ADT/SmallVectorExtras.h"

using namespace mlir;
using namespace mlir::te;

static int64_t getLength(Value value, uint64_t axis) {
  return getShape(value.getType())[axis].bound;
}

OpFoldResult ConvertOp::fold(FoldAdaptor) {
  if (getInput().getType() == getType())
    return getInput();
  // Widening to FP32 is exact, so only the second conversion rounds.
  auto first = getInput().getDefiningOp<ConvertOp>();
  if (!first || !first.getType().getElementType().isF32())
    return {};
  getInputMutable().assign(first.getInput());
  return getResult();
}

OpFoldResult ReshapeOp::fold(FoldAdaptor) {
  if (getInput().getType() == getType())
    return getInput();
  auto first = getInput().getDefiningOp<ReshapeOp>();
  if (!first)
    return {};
  getInputMutable().assign(first.getInput());
  return getResult();
}

OpFoldResult TransposeOp::fold(FoldAdaptor) {
  if (llvm::is_sorted(getPermutation()))
    return getInput();
  auto first = getInput().getDefiningOp<TransposeOp>();
  if (!first)
    return {};
  setPermutation(llvm::map_to_vector(getPermutation(),
                                     [&](int64_t dim) { return first.getPermutation()[dim]; }));
  getInputMutable().assign(first.getInput());
  return getResult();
}

OpFoldResult SliceOp::fold(FoldAdaptor) {
  if (getInput().getType() == getType())
    return getInput();
  if (auto first = getInput().getDefiningOp<SliceOp>(); first && first.getAxis() == getAxis()) {
    setOffset(first.getOffset() + getOffset());
    getInputMutable().assign(first.getInput());
    return getResult();
  }
  auto concat = getInput().getDefiningOp<ConcatOp>();
  if (!concat || concat.getAxis() != getAxis())
    return {};
  uint64_t offset = 0;
  for (Value part : concat.getInputs()) {
    if (offset == getOffset() && part.getType() == getType())
      return part;
    offset += getLength(part, getAxis());
  }
  return {};
}

OpFoldResult ConcatOp::fold(FoldAdaptor) {
  if (getInputs().size() == 1)
    return getInputs().front();
  // The slices of one tensor, put back in their order.
  Value source;
  uint64_t offset = 0;
  for (Value part : getInputs()) {
    auto slice = part.getDefiningOp<SliceOp>();
    if (!slice || slice.getAxis() != getAxis() || slice.getOffset() != offset ||
        (source && slice.getInput() != source))
      return {};
    source = slice.getInput();
    offset += getLength(part, getAxis());
  }
  return source.getType() == getType() ? source : OpFoldResult();
}

LogicalResult DropoutOp::canonicalize(DropoutOp op, PatternRewriter &rewriter) {
  if (!op.getRate().isZero())
    return failure();
  rewriter.replaceOpWithNewOp<ConvertOp>(op, op.getType(), op.getInput());
  return success();
}

LogicalResult QuantizeOp::canonicalize(QuantizeOp op, PatternRewriter &rewriter) {
  if (op.getCopies().size() != 2 || op.getResult(0).use_empty() == op.getResult(1).use_empty())
    return failure();
  Value used = op.getResult(op.getResult(0).use_empty() ? 1 : 0);
  SmallVector<Type, 2> types = {used.getType()};
  if (op.getCounts())
    types.push_back(op.getCounts().getType());
  auto single =
      QuantizeOp::create(rewriter, op.getLoc(), types, op->getOperands(), op.getProperties());
  rewriter.replaceAllUsesWith(used, single.getResult(0));
  if (op.getCounts())
    rewriter.replaceAllUsesWith(op.getCounts(), single.getCounts());
  rewriter.eraseOp(op);
  return success();
}
