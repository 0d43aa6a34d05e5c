#include "dialects/te/Ops.h"

using namespace mlir;
using namespace mlir::te;

#include "dialects/te/Interfaces.cpp.inc"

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

static bool holdsScales(Value value) {
  return isa<Float8E8M0FNUType>(getElementType(value.getType()));
}

Value RequantizeOp::getDequantized() {
  return getExtras().empty() || holdsScales(getExtras().front()) ? Value() : getExtras().front();
}

Value RequantizeOp::getInputScales() {
  return !getExtras().empty() && holdsScales(getExtras().back()) ? getExtras().back() : Value();
}

void RequantizeOp::expand(RewriterBase &rewriter) {
  OpBuilder::InsertionGuard guard(rewriter);
  rewriter.setInsertionPoint(*this);
  Type between = withElementType(getInput().getType(), getVia());
  Value decoded = DequantizeOp::create(rewriter, getLoc(), between, getInput(), getGroups());
  auto encode = BlockQuantizeOp::create(rewriter, getLoc(), getCopy().getType(), /*counts=*/Type(),
                                        decoded, /*amax=*/Value(), /*seed=*/Value(), getGroups(),
                                        /*stream=*/0, getEpsilon(), getPowerOfTwo(),
                                        /*hadamard=*/false, getNanOnInfinity());
  SmallVector<Value, 3> results = {encode.getCopy()};
  if (Value dequantized = getDequantized())
    results.push_back(rewriter.createOrFold<ConvertOp>(getLoc(), dequantized.getType(), decoded));
  if (Value scales = getInputScales())
    results.push_back(
        SwizzledScalesOp::create(rewriter, getLoc(), scales.getType(), getInput(), getGroups()));
  rewriter.replaceOp(*this, results);
}
