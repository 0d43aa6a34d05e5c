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

OpOperand *RecordAmaxOp::getTiedOperand(OpResult) { return &getHistoryMutable(); }
OpOperand *CheckIndicesOp::getTiedOperand(OpResult) { return &getErrorsMutable(); }

OpOperand *UpdateScaleOp::getTiedOperand(OpResult result) {
  return result == getNewScales() ? &getScalesMutable() : &getHistoryMutable();
}

OpOperand *GroupTableOp::getTiedOperand(OpResult result) {
  return result == getNewErrors() ? &getErrorsMutable()[0] : nullptr;
}

OpOperand *AppendRowsOp::getTiedOperand(OpResult result) {
  return result == getNewCache() ? &getCacheMutable() : &getErrorsMutable()[0];
}

bool AllReduceOp::isBitExact() { return getKind() == Reduction::Max; }
bool ReduceOp::isBitExact() { return getKind() == Reduction::Max; }
