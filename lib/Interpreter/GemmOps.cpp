#include "Casts.h"
#include "te/Interpreter/Matrix.h"
#include "te/Interpreter/Parallel.h"

#include <limits>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;

namespace {

/// An operand of a product: a matrix, and the way in which it is summed.
struct Factor {
  Tensor matrix;
  bool columnwise;

  int64_t getKept() const { return columnwise ? matrix.getColumns() : matrix.getRows(); }
  int64_t getSummed() const { return columnwise ? matrix.getRows() : matrix.getColumns(); }
};

} // namespace

/// Sets `result` to `lhs * rhs * alpha + bias`.
static void multiply(const Factor &lhs, const Factor &rhs, float alpha, Value bias, Value result,
                     Frame &frame) {
  ProductSize size{lhs.getKept(), rhs.getKept(), lhs.getSummed()};
  Floats sums(getElementCount(frame.getShape(result)));
  int64_t pitch = size.m ? int64_t(sums.size()) / size.m : 0;
  Floats a = lhs.matrix.toFloats();
  Floats b = rhs.matrix.toFloats();
  addProductInParallel(size, {a.data(), lhs.matrix.getColumns(), lhs.columnwise},
                       {b.data(), rhs.matrix.getColumns(), rhs.columnwise}, sums.data(), pitch);

  Floats offsets = bias ? frame.getFloats(bias) : Floats(size.n);
  forEachIndex(size.m, pitch, [&](int64_t row) {
    float *values = sums.data() + row * pitch;
    for (int64_t column = 0; column < size.n; ++column)
      values[column] = values[column] * alpha + offsets[column];
    // Padding is unspecified; a NaN shows whoever reads it.
    std::fill(values + size.n, values + pitch, std::numeric_limits<float>::quiet_NaN());
  });
  frame.setFloats(result, sums);
}

/// `tensor` as a matrix whose columns are the contracting dimensions, in their order.
static Factor contractAlongRows(const Tensor &tensor, ArrayRef<int64_t> contracting) {
  Extents permutation;
  for (int64_t axis : llvm::seq(int64_t(tensor.getShape().size())))
    if (!llvm::is_contained(contracting, axis))
      permutation.push_back(axis);
  llvm::append_range(permutation, contracting);
  Tensor permuted = tensor.transpose(permutation);
  ArrayRef<int64_t> shape = permuted.getShape();
  return {permuted.reshape({getElementCount(shape.drop_back(contracting.size())),
                            getElementCount(shape.take_back(contracting.size()))}),
          /*columnwise=*/false};
}

void interpreter::evaluate(DenseOp op, Frame &frame) {
  multiply(contractAlongRows(frame.get(op.getInput()), op.getInputContracting()),
           contractAlongRows(frame.get(op.getKernel()), op.getKernelContracting()), 1, op.getBias(),
           op, frame);
}

void interpreter::evaluate(GemmOp op, Frame &frame) {
  multiply({frame.get(op.getLhs()), op.getLhsDirection() == Direction::Columnwise},
           {frame.get(op.getRhs()), op.getRhsDirection() == Direction::Columnwise},
           op.getAlpha() ? frame.getScalar(op.getAlpha()) : 1, op.getBias(), op, frame);
}

/// Block scales go into the operand; a factor for the whole tensor is left to the product.
static Factor getFactor(TypedValue<QuantizedType> operand, const Frame &frame) {
  QuantizedType type = operand.getType();
  if (type.isPerTensor())
    return {frame.get(operand), type.isColumnwise()};
  Quantized whole = getQuantized(frame, operand, getGroups(frame, nullptr, operand).front());
  return {Tensor::fromFloats(DataType::F32, frame.getShape(operand),
                             decode(whole, type, /*blocksOnly=*/true)),
          type.isColumnwise()};
}

void interpreter::evaluate(ScaledGemmOp op, Frame &frame) {
  float alpha = 1, lhs = frame.getScales(op.getLhs()).whole.front(),
        rhs = frame.getScales(op.getRhs()).whole.front();
  if (op.getAlpha())
    alpha = frame.getScalar(op.getAlpha());
  else if (op.getLhs().getType().isFp4())
    alpha = getGlobalScale(lhs, rhs);
  else if (op.getLhs().getType().isPerTensor())
    alpha = lhs * rhs;
  multiply(getFactor(op.getLhs(), frame), getFactor(op.getRhs(), frame), alpha, op.getBias(), op,
           frame);
}
