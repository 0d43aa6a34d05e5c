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
  int64_t length = frame.getShape(op)[op.getAxis()];
  frame.set(op, frame.get(op.getInput()).slice(op.getAxis(), int64_t(op.getOffset()), length),
            frame.getScaleInv(op.getInput()));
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
