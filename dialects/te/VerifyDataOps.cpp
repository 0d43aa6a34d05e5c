// Verifiers of the ops in DataOps.td.

#include "dialects/te/Verify.h"

#include "llvm/ADT/SmallVectorExtras.h"

using namespace mlir;
using namespace mlir::te;

LogicalResult ConvertOp::verify() {
  if (failed(verifyElementwiseShapes(*this)))
    return failure();
  // C1
  return expectShape(*this, "result", getResult(), getShape(getInput()), "that of input");
}

LogicalResult CopyOp::verify() {
  if (failed(verifyBounded(*this)))
    return failure();
  // C1
  return expectType(*this, "result", getResult(), getInput().getType(), "that of input");
}

LogicalResult ZerosOp::verify() { return verifyElementwiseShapes(*this); }

static LogicalResult verifyAxis(Operation *op, int64_t axis, ArrayRef<Dim> shape) {
  if (axis == std::ssize(shape) - 1 || (axis == 0 && isFixed(shape)))
    return success();
  return op->emitOpError() << "axis is " << axis << ", but must be the last dimension of "
                           << describe(shape)
                           << ", or the first if all sizes are fixed; transpose the tensor first";
}

/// Fails unless `part` differs from `whole` only in a fixed size along `axis`.
static LogicalResult verifyPart(Operation *op, Value part, Value whole, int64_t axis) {
  Shape shape = getShape(part), wholeShape = getShape(whole);
  bool sameRank = shape.size() == wholeShape.size();
  if (sameRank)
    wholeShape[axis].bound = shape[axis].bound;
  if (part.getType() == withShape(whole.getType(), wholeShape))
    return success();
  return op->emitOpError() << "part " << part.getType() << " may differ from the whole "
                           << whole.getType() << " only in the size of axis " << axis;
}

LogicalResult SliceOp::verify() {
  int64_t axis = getAxisAttr().getInt(), offset = getOffsetAttr().getInt();
  // C1, C2
  if (failed(verifyShapes(*this)) || failed(verifyAxis(*this, axis, getShape(getInput()))) ||
      failed(verifyPart(*this, getResult(), getInput(), axis)))
    return failure();
  // C3
  Shape shape = getShape(getInput());
  int64_t length = getShape(getResult())[axis].bound;
  if (offset < 0 || offset > shape[axis].bound - length)
    return emitOpError() << "takes " << length << " elements from " << offset << ", but axis "
                         << axis << " has only 0 to " << shape[axis].bound - 1;
  // C4
  auto quantized = dyn_cast<QuantizedType>(getInput().getType());
  if (quantized && quantized.isGrouped())
    return emitOpError() << "cuts a grouped tensor; slice before quantizing";
  if (quantized && quantized.isColumnwise() != (axis == std::ssize(shape) - 1))
    return emitOpError() << "cuts a " << stringifyDirection(quantized.getDirection())
                         << " tensor along its direction; slice before quantizing";
  // C5
  if (quantized && !quantized.isPerTensor() && quantized.hasSquareBlocks()) {
    int64_t start = offset;
    if (!quantized.isColumnwise())
      start *= getMaxElements(ArrayRef(shape).drop_front().drop_back());
    if (start % quantized.getBlockLength() != 0)
      return emitOpError() << "starts " << start % quantized.getBlockLength()
                           << " lines into a block of " << quantized.getBlockLength()
                           << "; slice before quantizing";
  }
  return success();
}

LogicalResult ConcatOp::verify() {
  if (failed(verifyShapes(*this)))
    return failure();
  // C1
  if (getInputs().empty())
    return emitOpError() << "needs at least one input";
  // C2
  int64_t axis = getAxisAttr().getInt();
  Shape shape = getShape(getResult());
  if (failed(verifyAxis(*this, axis, shape)))
    return failure();
  uint64_t total = 0;
  for (Value input : getInputs()) {
    // C3
    if (failed(verifyPart(*this, input, getResult(), axis)))
      return failure();
    total = llvm::SaturatingAdd(total, uint64_t(getShape(input)[axis].bound));
  }
  // C4
  if (total != uint64_t(shape[axis].bound))
    return emitOpError() << "result has size " << shape[axis].bound << " along axis " << axis
                         << ", but the inputs add up to " << total;
  return success();
}

LogicalResult ReshapeOp::verify() {
  if (failed(verifyBounded(*this)))
    return failure();
  // C1
  Type from = getInput().getType().getElementType(), to = getType().getElementType();
  if (from != to)
    return emitOpError() << "changes " << from << " to " << to << "; use te.convert for that";
  // C2
  if (!haveSameCount(getShape(getInput()), getShape(getResult())))
    return emitOpError() << "turns " << describe(getShape(getInput())) << " into "
                         << describe(getShape(getResult()))
                         << ", but must keep the run-time dimensions and the product of the others";
  return success();
}

LogicalResult TransposeOp::verify() {
  if (failed(verifyShapes(*this)))
    return failure();
  // C1
  Shape shape = getShape(getInput());
  auto dimensions = llvm::seq<int64_t>(std::ssize(shape));
  ArrayRef<int64_t> permutation = getPermutation();
  if (!std::is_permutation(permutation.begin(), permutation.end(), dimensions.begin(),
                           dimensions.end()))
    return emitOpError() << "permutation is [" << permutation << "], but must list each of 0 to "
                         << shape.size() - 1 << " once";
  // C2
  Shape permuted = llvm::map_to_vector<4>(permutation, [&](int64_t dim) { return shape[dim]; });
  return expectType(*this, "result", getResult(),
                    getTensorType(permuted, getInput().getType().getElementType()),
                    "that of input, permuted");
}
