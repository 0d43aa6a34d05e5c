#include "Frame.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;

void interpreter::evaluate(ConvertOp op, Frame &frame) {
  frame.setFloats(op, frame.getFloats(op.getInput()));
}

void interpreter::evaluate(CopyOp op, Frame &frame) { frame.set(op, frame.get(op.getInput())); }

void interpreter::evaluate(ZerosOp op, Frame &frame) {
  frame.setFloats(op, Floats(getElementCount(frame.getShape(op))));
}

void interpreter::evaluate(SliceOp op, Frame &frame) {
  Extents shape = frame.getShape(op);
  auto offset = int64_t(op.getOffset());
  Tensor part = frame.get(op.getInput()).slice(op.getAxis(), offset, shape[op.getAxis()]);
  Scales scales = frame.getScales(op.getInput());
  if (scales.blocks) {
    ScaleLayout layout = getScaleLayout(cast<QuantizedType>(op.getType()), part.getRows());
    if (layout.columnwise)
      scales.blocks = scales.blocks->slice(1, offset / layout.columns,
                                           llvm::divideCeilSigned(shape.back(), layout.columns));
    else
      scales.blocks = scales.blocks->slice(0, offset * (part.getRows() / shape[0]) / layout.rows,
                                           llvm::divideCeilSigned(part.getRows(), layout.rows));
  }
  frame.set(op, part, scales);
}

void interpreter::evaluate(ConcatOp op, Frame &frame) {
  std::vector<Tensor> parts;
  for (Value input : op.getInputs())
    parts.push_back(frame.get(input));
  frame.set(op, Tensor::concat(parts, op.getAxis()));
}

void interpreter::evaluate(ReshapeOp op, Frame &frame) {
  frame.set(op, frame.get(op.getInput()).reshape(frame.getShape(op)));
}

void interpreter::evaluate(TransposeOp op, Frame &frame) {
  frame.set(op, frame.get(op.getInput()).transpose(op.getPermutation()));
}
