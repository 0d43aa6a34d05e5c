// How the operands and results of each op line up with the matrix that it goes over.

#include "dialects/te/Ops.h"

using namespace mlir;
using namespace mlir::te;

static bool isFirst(OpOperand &operand) { return operand.getOperandNumber() == 0; }

static Mapping getFullUnlessScalar(Value value) {
  return getShape(value.getType()).empty() ? Mapping::Scalar : Mapping::Full;
}

//===- Primitives ---------------------------------------------------------===//

Type ReduceOp::getDomain() { return getInput().getType(); }
Mapping ReduceOp::getOperandMapping(OpOperand &) { return Mapping::Full; }

Mapping ReduceOp::getResultMapping(OpResult) {
  switch (getScope()) {
  case ReductionScope::PerRow:
    return Mapping::PerRow;
  case ReductionScope::PerColumn:
    return Mapping::PerColumn;
  case ReductionScope::Scalar:
    return Mapping::Scalar;
  }
  llvm_unreachable("unknown scope");
}

int64_t ReduceOp::getSegmentColumns() {
  return getScope() == ReductionScope::PerRow ? getColumns(getDomain()) / getColumns(getType()) : 0;
}

Mapping ConstantOp::getOperandMapping(OpOperand &) { llvm_unreachable("it has no operand"); }
Mapping ConstantOp::getResultMapping(OpResult result) { return getFullUnlessScalar(result); }
Mapping IotaOp::getOperandMapping(OpOperand &) { llvm_unreachable("it has no operand"); }
Mapping RandomBitsOp::getOperandMapping(OpOperand &) { return Mapping::Opaque; }
Mapping RotateHalfOp::getOperandMapping(OpOperand &) { return Mapping::Full; }
int64_t RotateHalfOp::getSegmentColumns() { return int64_t(getHeadDim()); }
Mapping GatherRowsOp::getOperandMapping(OpOperand &) { return Mapping::Opaque; }
Mapping PermuteOp::getOperandMapping(OpOperand &) { return Mapping::Opaque; }

/// Each input lines up with its own part of the result.
Mapping ConcatOp::getOperandMapping(OpOperand &) { return Mapping::Full; }

Type GroupedColumnSumOp::getDomain() { return getInput().getType(); }
Mapping GroupedColumnSumOp::getResultMapping(OpResult) { return Mapping::PerColumn; }

Mapping GroupedColumnSumOp::getOperandMapping(OpOperand &operand) {
  return isFirst(operand) ? Mapping::Full : Mapping::Opaque;
}

//===- Composites that are sharded before they are decomposed -------------===//

Mapping ConvertOp::getOperandMapping(OpOperand &) { return Mapping::Full; }
Mapping CopyOp::getOperandMapping(OpOperand &) { return Mapping::Full; }
Mapping StopGradientOp::getOperandMapping(OpOperand &) { return Mapping::Full; }

/// Each half of a gated input lines up with the result.
Mapping ActivationOp::getOperandMapping(OpOperand &) { return Mapping::Full; }

Mapping AddOp::getOperandMapping(OpOperand &operand) {
  return getShape(operand.get().getType()) == getShape(getType()) ? Mapping::Full
                                                                  : Mapping::PerColumn;
}

Mapping DropoutOp::getOperandMapping(OpOperand &operand) {
  return isFirst(operand) ? Mapping::Full : Mapping::Opaque;
}

Mapping NormOp::getOperandMapping(OpOperand &operand) {
  return isFirst(operand) ? Mapping::Full : Mapping::PerColumn;
}

int64_t NormOp::getSegmentColumns() { return getColumns(getGamma().getType()); }

/// The positions lack the last dimension of 1.
Mapping RopeOp::getOperandMapping(OpOperand &operand) {
  return isFirst(operand) ? Mapping::Full : Mapping::PerRow;
}

int64_t RopeOp::getSegmentColumns() { return int64_t(getHeadDim()); }

//===- Casts and their scales ---------------------------------------------===//

/// A cast takes its matrix first. Its other floats are scales and amaxes.
static Mapping getCastMapping(OpOperand &operand) {
  if (isFirst(operand))
    return Mapping::Full;
  return isFloatTensor(operand.get().getType()) ? Mapping::Scalar : Mapping::Opaque;
}

Mapping QuantizeOp::getOperandMapping(OpOperand &operand) { return getCastMapping(operand); }
Mapping BlockQuantizeOp::getOperandMapping(OpOperand &operand) { return getCastMapping(operand); }
Mapping DequantizeOp::getOperandMapping(OpOperand &operand) { return getCastMapping(operand); }
Mapping SwizzleOp::getOperandMapping(OpOperand &operand) { return getCastMapping(operand); }
Mapping SwizzledScalesOp::getOperandMapping(OpOperand &operand) { return getCastMapping(operand); }
Mapping AmaxOp::getOperandMapping(OpOperand &operand) { return getCastMapping(operand); }

Mapping QuantizeOp::getResultMapping(OpResult result) {
  return result == getCounts() ? Mapping::Opaque : Mapping::Full;
}

Type SwizzledScalesOp::getDomain() { return getInput().getType(); }
Mapping SwizzledScalesOp::getResultMapping(OpResult) { return Mapping::Opaque; }

Type AmaxOp::getDomain() { return getInput().getType(); }
Mapping AmaxOp::getResultMapping(OpResult) { return Mapping::Scalar; }

Mapping GlobalScaleOp::getOperandMapping(OpOperand &) { return Mapping::Opaque; }
Mapping GlobalScaleOp::getResultMapping(OpResult) { return Mapping::Scalar; }

Mapping ComputeScaleOp::getOperandMapping(OpOperand &) { return Mapping::Scalar; }
Mapping ComputeScaleOp::getResultMapping(OpResult) { return Mapping::Scalar; }

Mapping ReadScaleOp::getOperandMapping(OpOperand &operand) {
  return getAmax() && &operand == getAmaxMutable().begin() ? Mapping::Scalar : Mapping::Opaque;
}

Mapping ReadScaleOp::getResultMapping(OpResult) { return Mapping::Scalar; }

Mapping RecordAmaxOp::getOperandMapping(OpOperand &operand) {
  return &operand == &getAmaxMutable() ? Mapping::Scalar : Mapping::Opaque;
}

Mapping RecordAmaxOp::getResultMapping(OpResult) { return Mapping::Opaque; }
