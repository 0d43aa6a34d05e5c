// The values of one call of an entry point, and the ops that compute them.

#ifndef TE_LIB_INTERPRETER_FRAME_H
#define TE_LIB_INTERPRETER_FRAME_H

#include "dialects/te/Ops.h"
#include "te/Interpreter/Interpreter.h"

namespace mlir::te::interpreter {

class Frame {
public:
  Frame(const LiveSizes &sizes, bool record) : sizes(sizes), record(record) {}

  /// A quantized value gives its codes, never transposed.
  Tensor get(Value value) const { return slots.at(value).tensor; }
  float getScaleInv(Value value) const { return slots.at(value).scaleInv; }
  Floats getFloats(Value value) const { return get(value).toFloats(); }
  float getScalar(Value value) const { return getFloats(value).front(); }

  /// The live shape of a value, computed or not.
  Extents getShape(Value value) const { return getLiveShape(te::getShape(value.getType()), sizes); }

  /// The value of the entry's flag, the only one of type i1.
  bool isRecording() const { return record; }

  void set(Value value, Tensor tensor, float scaleInv = 1) {
    assert(tensor.getShape() == ArrayRef<int64_t>(getShape(value)));
    slots.try_emplace(value, Slot{std::move(tensor), scaleInv});
  }

  /// Rounds `values` to the element type of `value`: the one rounding of an op.
  void setFloats(Value value, ArrayRef<float> values, float scaleInv = 1) {
    DataType type = getDataType(getElementType(value.getType()));
    set(value, Tensor::fromFloats(type, getShape(value), values), scaleInv);
  }

  void release(Value value) { slots.erase(value); }

private:
  struct Slot {
    Tensor tensor;
    float scaleInv;
  };

  const LiveSizes &sizes;
  bool record;
  DenseMap<Value, Slot> slots;
};

void evaluate(ActivationOp op, Frame &frame);
void evaluate(ActivationGradOp op, Frame &frame);

void evaluate(AttentionOp op, Frame &frame);
void evaluate(AttentionGradOp op, Frame &frame);

void evaluate(ConcatOp op, Frame &frame);
void evaluate(ConvertOp op, Frame &frame);
void evaluate(CopyOp op, Frame &frame);
void evaluate(ReshapeOp op, Frame &frame);
void evaluate(SliceOp op, Frame &frame);
void evaluate(TransposeOp op, Frame &frame);
void evaluate(ZerosOp op, Frame &frame);

void evaluate(DenseOp op, Frame &frame);
void evaluate(GemmOp op, Frame &frame);
void evaluate(ScaledGemmOp op, Frame &frame);

void evaluate(AddOp op, Frame &frame);
void evaluate(ColumnSumOp op, Frame &frame);
void evaluate(DropoutOp op, Frame &frame);
void evaluate(NormOp op, Frame &frame);
void evaluate(NormGradOp op, Frame &frame);
void evaluate(RopeOp op, Frame &frame);

void evaluate(AmaxOp op, Frame &frame);
void evaluate(ComputeScaleOp op, Frame &frame);
void evaluate(DequantizeOp op, Frame &frame);
void evaluate(QuantizeOp op, Frame &frame);
void evaluate(ReadScaleOp op, Frame &frame);
void evaluate(RecordAmaxOp op, Frame &frame);
void evaluate(UpdateScaleOp op, Frame &frame);

} // namespace mlir::te::interpreter

#endif // TE_LIB_INTERPRETER_FRAME_H
