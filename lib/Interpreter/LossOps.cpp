#include "Frame.h"
#include "te/Interpreter/Matrix.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;

static double getRowLoss(LinearCrossEntropyOp op, MutableArrayRef<float> logits, int64_t label) {
  if (label < 0 || label >= std::ssize(logits))
    return std::numeric_limits<double>::quiet_NaN();
  if (float cap = op.getSoftcap().convertToFloat(); cap > 0)
    for (float &logit : logits)
      logit = cap * std::tanh(logit / cap);
  double largest = *llvm::max_element(logits), powers = 0;
  for (float logit : logits)
    powers += std::exp(logit - largest);
  double logSum = largest + std::log(powers);
  double smoothing = op.getLabelSmoothing().convertToDouble();
  // Without smoothing, a logit of -inf must not make the loss NaN.
  double mean = smoothing > 0 ? llvm::sum_of(logits, 0.0) / double(logits.size()) : 0;
  return logSum - (1 - smoothing) * logits[label] - smoothing * mean +
         op.getZLoss().convertToDouble() * logSum * logSum;
}

llvm::Error interpreter::evaluate(LinearCrossEntropyOp op, Frame &frame) {
  if (op.getRanksAttr())
    return refuse(
        op, "with ranks, it must be decomposed before it can be interpreted; run te-decompose");
  Tensor input = frame.get(op.getInput()), weight = frame.get(op.getWeight());
  ProductSize size{input.getRows(), weight.getRows(), weight.getColumns()};
  Floats logits(size.m * size.n);
  addProductInParallel(size, {input.toFloats().data(), size.k}, {weight.toFloats().data(), size.k},
                       logits.data(), size.n);
  logits = Tensor::fromFloats(input.getType(), {size.m, size.n}, logits).toFloats();

  double total = 0, count = 0;
  for (auto [row, label] : llvm::enumerate(frame.get(op.getLabels()).toIntegers())) {
    if (label == int64_t(op.getIgnoreIndex()))
      continue;
    total += getRowLoss(op, MutableArrayRef(logits).slice(row * size.n, size.n), label);
    ++count;
  }
  frame.setFloats(op, float(op.getSum() ? total : total / std::max(count, 1.0)));
  return llvm::Error::success();
}
