// Verifiers of the ops in GemmOps.td and LossOps.td.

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

static LogicalResult verifyLossSettings(LinearCrossEntropyOp op) {
  // C4
  if (float share = op.getLabelSmoothing().convertToFloat(); std::clamp(share, 0.0f, 1.0f) != share)
    return op.emitOpError() << "has label_smoothing " << share << ", but it must be from 0 to 1";
  for (const auto &[name, value] :
       {std::pair("softcap", op.getSoftcap()), {"z_loss", op.getZLoss()}})
    if (!value.isZero() && (!value.isNormal() || value.isNegative()))
      return op.emitOpError() << "has " << name << " " << value.convertToFloat()
                              << ", but it must be 0 or a positive normal number";
  // C5
  if (auto ignored = int64_t(op.getIgnoreIndex()); !llvm::isInt<32>(ignored))
    return op.emitOpError() << "has ignore_index " << ignored << ", but labels have 32 bits";
  // C6
  constexpr int64_t kMostChunks = 256;
  int64_t rows = getMaxRows(op.getInput().getType());
  int64_t least = std::max<int64_t>(llvm::divideCeilSigned(rows, kMostChunks), 1);
  if (auto size = int64_t(op.getChunkRows()); size < least)
    return op.emitOpError() << "has chunks of " << size << " rows, but " << rows
                            << " rows need chunks of at least " << least;
  // C7
  if (op.getLayer().empty())
    return op.emitOpError() << "has an empty layer; give it a name";
  return success();
}

LogicalResult LinearCrossEntropyOp::verify() {
  if (failed(verifyShapes(*this, {getInput(), getWeight()})))
    return failure();
  Shape input = getShape(getInput()), weight = getShape(getWeight());
  // C1
  if (input.size() < 2)
    return emitOpError() << "input has shape " << describe(input)
                         << ", but needs at least two dimensions";
  if (failed(expectShape(*this, "labels", getLabels(), ArrayRef(input).drop_back(),
                         "the rows of input")))
    return failure();
  // C2. A label is compared as an FP32 number.
  constexpr int64_t kLargestVocabulary = 1 << 24;
  if (weight.size() != 2 || !isFixed(weight) || weight.back() != input.back() ||
      weight.front().bound > kLargestVocabulary || getVocabulary() > kLargestVocabulary)
    return emitOpError() << "weight has shape " << describe(weight)
                         << ", but must be a fixed matrix of at most " << kLargestVocabulary
                         << " rows with the columns of " << describe(input);
  // C3
  if (Type element = getInput().getType().getElementType();
      element != getWeight().getType().getElementType())
    return emitOpError() << "mixes " << element << " and " << getWeight().getType().getElementType()
                         << ", but must have one element type; add a te.convert";
  // C8
  if (getRanksAttr() && !isFixed(input))
    return emitOpError() << "input has shape " << describe(input)
                         << ", but ranks exchange only tensors of fixed sizes";
  return verifyLossSettings(*this);
}
