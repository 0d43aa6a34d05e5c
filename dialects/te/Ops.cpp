#include "dialects/te/Ops.h"

using namespace mlir;
using namespace mlir::te;

SmallVector<float> RopeOp::computeFrequencies() {
  if (auto listed = getFrequencies())
    return llvm::to_vector(*listed);
  int64_t rotated = getRotaryDim().value_or(getHeadDim());
  double base = getBase() ? getBase()->convertToDouble() : 10000.0;
  SmallVector<float> frequencies;
  // The exponent, the power and the quotient are each rounded to FP32, as the frameworks do.
  for (int64_t channel = 0; channel < rotated; channel += 2)
    frequencies.push_back(1.0f / float(std::pow(base, float(channel) / float(rotated))));
  return frequencies;
}

void RequantizeOp::expand(RewriterBase &rewriter) {
  OpBuilder::InsertionGuard guard(rewriter);
  rewriter.setInsertionPoint(*this);
  Type between = getTensorType(getShape(getInput().getType()), getVia());
  Value decoded = DequantizeOp::create(rewriter, getLoc(), between, getInput());
  auto encode = BlockQuantizeOp::create(rewriter, getLoc(), getCopy().getType(), /*counts=*/Type(),
                                        decoded, /*amax=*/Value(), /*seed=*/Value(), /*stream=*/0,
                                        getEpsilon(), getPowerOfTwo());
  Value results[] = {encode.getCopy(), decoded};
  rewriter.replaceOp(*this, ArrayRef(results).take_front(getNumResults()));
}
