// Verifiers of the ops in GemmOps.td.

#include "dialects/te/Storage.h"
#include "dialects/te/Verify.h"

using namespace mlir;
using namespace mlir::te;

static LogicalResult verifyContracting(DenseOp op, StringRef name, ArrayRef<int64_t> contracting,
                                       int64_t rank) {
  for (int64_t dim : contracting)
    if (dim < 0 || dim >= rank || llvm::count(contracting, dim) > 1)
      return op.emitOpError() << "contracts [" << contracting << "] of " << name
                              << ", but these must be distinct dimensions from 0 to " << rank - 1;
  return success();
}

static Shape dropDimensions(ArrayRef<Dim> shape, ArrayRef<int64_t> dropped) {
  Shape rest;
  for (auto [index, dim] : llvm::enumerate(shape))
    if (!llvm::is_contained(dropped, int64_t(index)))
      rest.push_back(dim);
  return rest;
}

LogicalResult DenseOp::verify() {
  if (failed(verifyShapes(*this)))
    return failure();
  Shape input = getShape(getInput()), kernel = getShape(getKernel());
  ArrayRef<int64_t> ofInput = getInputContracting(), ofKernel = getKernelContracting();
  // C1
  if (ofInput.size() != ofKernel.size())
    return emitOpError() << "contracts " << ofInput.size() << " dimensions of input and "
                         << ofKernel.size() << " of kernel, but they must pair up";
  if (failed(verifyContracting(*this, "input", ofInput, std::ssize(input))) ||
      failed(verifyContracting(*this, "kernel", ofKernel, std::ssize(kernel))))
    return failure();
  // C2
  if (!isFixed(kernel))
    return emitOpError() << "kernel has shape " << describe(kernel)
                         << ", but all its sizes must be fixed";
  for (auto [left, right] : llvm::zip(ofInput, ofKernel))
    if (input[left] != kernel[right])
      return emitOpError() << "pairs dimension " << left << " of " << describe(input)
                           << " with dimension " << right << " of " << describe(kernel)
                           << ", but their sizes must be equal";
  // C3, C4
  Shape result = dropDimensions(input, ofInput), features = dropDimensions(kernel, ofKernel);
  result.append(features);
  if (failed(expectShape(*this, "result", getResult(), result,
                         "the other dimensions of input, then of kernel")) ||
      (getBias() &&
       failed(expectShape(*this, "bias", getBias(), features, "the other dimensions of kernel"))))
    return failure();
  // C5
  for (Type operand : getOperandTypes())
    if (getElementType(operand) != getType().getElementType())
      return emitOpError() << "mixes " << getElementType(operand) << " and "
                           << getType().getElementType()
                           << ", but must have one element type; add a te.convert";
  // C6
  if (getLayer() && getLayer()->empty())
    return emitOpError() << "layer is empty; name it, or leave the attribute out";
  return success();
}

namespace {
/// An operand of a matrix product, split into what is summed over and what is left.
struct Factor {
  Factor(Value value, Direction direction)
      : summed{Dim{getColumns(value.getType())}}, kept(getRowShape(value.getType())) {
    if (direction == Direction::Columnwise)
      std::swap(summed, kept);
  }

  Shape summed, kept;
};
} // namespace

/// C1 to C3 of both GEMM ops. The result's columns may be rounded up to a multiple of `padding`.
static LogicalResult verifyProduct(Operation *op, const Factor &lhs, const Factor &rhs, Value bias,
                                   int64_t padding) {
  // C1
  if (!haveSameCount(lhs.summed, rhs.summed))
    return op->emitOpError() << "sums lhs over " << describe(lhs.summed) << " and rhs over "
                             << describe(rhs.summed)
                             << ", but these must be equal; check the directions";
  // C2
  Type result = op->getResult(0).getType();
  int64_t columns = getColumns(result), product = getMaxElements(rhs.kept);
  if (!haveSameCount(getRowShape(result), lhs.kept) || !isFixed(rhs.kept) ||
      (columns != product && columns != int64_t(llvm::alignTo(product, padding))))
    return op->emitOpError() << "result has shape " << describe(getShape(result))
                             << ", but must have " << describe(lhs.kept) << " rows and "
                             << describe(rhs.kept) << " columns";
  // C3
  return bias ? expectShape(op, "bias", bias, Dim{columns}, "one element for each column")
              : success();
}

LogicalResult GemmOp::verify() {
  if (failed(verifyShapes(*this, {getLhs(), getRhs(), getBias(), getResult()})) ||
      failed(verifyProduct(*this, {getLhs(), getLhsDirection()}, {getRhs(), getRhsDirection()},
                           getBias(), /*padding=*/1)))
    return failure();
  return verifyProductTypes(*this, getLhs(), getRhs(), getResult()); // C4
}

LogicalResult ScaledGemmOp::verify() {
  QuantizedType lhs = getLhs().getType(), rhs = getRhs().getType();
  if (failed(verifyShapes(*this, {getLhs(), getRhs(), getBias(), getResult()})) ||
      failed(verifyProduct(*this, {getLhs(), lhs.getDirection()}, {getRhs(), rhs.getDirection()},
                           getBias(), kQuantizedPadding)))
    return failure();
  // C4, C5
  if (failed(verifyScaledFactors(*this, lhs, rhs)))
    return failure();
  if (lhs.isGrouped() || rhs.isGrouped())
    return emitOpError() << "has a grouped operand; use te.scaled_grouped_gemm";
  // C6
  if (getAlpha() && !lhs.isFp4())
    return emitOpError() << "has an alpha, which only 4-bit operands take; remove it";
  return success();
}
