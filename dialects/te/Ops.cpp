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
