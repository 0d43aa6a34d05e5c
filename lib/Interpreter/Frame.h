// The values of one call of an entry point, and the ops that compute them.

#ifndef TE_LIB_INTERPRETER_FRAME_H
#define TE_LIB_INTERPRETER_FRAME_H

#include "dialects/te/Ops.h"
#include "te/Interpreter/Interpreter.h"
#include "llvm/Support/FormatVariadic.h"

namespace mlir::te::interpreter {

/// What decodes the codes of a quantized value.
struct Scales {
  /// The one scale, or the amax of 4-bit codes: of the tensor, or of each of its groups.
  Floats whole = {1};
  /// A matrix that lies like the tensor, with the entries that ScaleLayout describes. Scales that
  /// are swizzled group by group are a vector, as on a device.
  std::optional<Tensor> blocks;
};

class Frame {
public:
  Frame(const LiveSizes &sizes, bool record) : sizes(sizes), record(record) {}

  /// A quantized value gives its codes, never transposed.
  Tensor get(Value value) const { return slots.at(value).tensor; }
  Scales getScales(Value value) const { return slots.at(value).scales; }
  Floats getFloats(Value value) const { return get(value).toFloats(); }
  float getScalar(Value value) const { return getFloats(value).front(); }

  /// The live shape of a value, computed or not. Grouped codes have their padded rows.
  Extents getShape(Value value) const {
    auto type = dyn_cast<QuantizedType>(value.getType());
    if (type && type.isGrouped())
      return {getPaddedRows(type), getColumns(type)};
    return getLive(te::getShape(value.getType()));
  }
  Extents getLive(ArrayRef<Dim> shape) const { return getLiveShape(shape, sizes); }

  /// The value of the entry's flag, the only one of type i1.
  bool isRecording() const { return record; }

  void set(Value value, Tensor tensor, Scales scales = {}) {
    assert(tensor.getShape() == ArrayRef<int64_t>(getShape(value)));
    slots.try_emplace(value, Slot{std::move(tensor), std::move(scales)});
  }

  /// Rounds `values` to the element type of `value`: the one rounding of an op.
  void setFloats(Value value, ArrayRef<float> values, Scales scales = {}) {
    DataType type = getDataType(getElementType(value.getType()));
    set(value, Tensor::fromFloats(type, getShape(value), values), std::move(scales));
  }

  void setIntegers(Value value, ArrayRef<int64_t> values) {
    DataType type = getDataType(getElementType(value.getType()));
    set(value, Tensor::fromIntegers(type, getShape(value), values));
  }

  void release(Value value) { slots.erase(value); }

private:
  struct Slot {
    Tensor tensor;
    Scales scales;
  };

  const LiveSizes &sizes;
  bool record;
  DenseMap<Value, Slot> slots;
};

/// Give an entry point its argument from `memory`, and put its result there.
llvm::Error readArgument(const EntryValue &entryValue, Value argument, const LiveSizes &sizes,
                         Memory &memory, Frame &frame);
void writeResult(const EntryValue &entryValue, Value result, const Frame &frame, Memory &memory);

/// The error of an op whose operands hold values that it does not take.
template <class... Args>
llvm::Error refuse(Operation *op, const char *format, const Args &...args) {
  std::string subject = op->getName().getStringRef().str();
  if (auto layer = op->getAttrOfType<StringAttr>("layer"))
    subject += " of layer \"" + layer.str() + "\"";
  return llvm::createStringError(subject + ": " + llvm::formatv(format, args...).str());
}

/// Fails unless each of `indices` is from 0 to below `limit`.
llvm::Error checkIndices(Operation *op, ArrayRef<int64_t> indices, int64_t limit);

void evaluate(MapOp op, Frame &frame);
void evaluate(YieldOp op, Frame &frame);

void evaluate(ConstantOp op, Frame &frame);
llvm::Error evaluate(GatherRowsOp op, Frame &frame);
void evaluate(IotaOp op, Frame &frame);
void evaluate(RandomBitsOp op, Frame &frame);
void evaluate(ReduceOp op, Frame &frame);
void evaluate(RotateHalfOp op, Frame &frame);
llvm::Error evaluate(ScatterAddRowsOp op, Frame &frame);
void evaluate(StopGradientOp op, Frame &frame);

void evaluate(ActivationOp op, Frame &frame);
void evaluate(ActivationGradOp op, Frame &frame);

void evaluate(AttentionOp op, Frame &frame);
void evaluate(AttentionGradOp op, Frame &frame);
void evaluate(ClearPaddingOp op, Frame &frame);
void evaluate(TokenPositionsOp op, Frame &frame);
llvm::Error evaluate(AppendRowsOp op, Frame &frame);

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

llvm::Error evaluate(LinearCrossEntropyOp op, Frame &frame);

llvm::Error evaluate(CheckIndicesOp op, Frame &frame);
llvm::Error evaluate(GroupTableOp op, Frame &frame);
void evaluate(GroupedColumnSumOp op, Frame &frame);
llvm::Error evaluate(GroupedDenseOp op, Frame &frame);
void evaluate(GroupedGemmOp op, Frame &frame);
void evaluate(ScaledGroupedGemmOp op, Frame &frame);

llvm::Error evaluate(PermuteOp op, Frame &frame);
llvm::Error evaluate(PermutedDotOp op, Frame &frame);
void evaluate(RouteOp op, Frame &frame);
llvm::Error evaluate(RouteGradOp op, Frame &frame);
llvm::Error evaluate(SortByExpertOp op, Frame &frame);
llvm::Error evaluate(UnpermuteOp op, Frame &frame);

void evaluate(FanOutOp op, Frame &frame);
void evaluate(SplitSeedOp op, Frame &frame);
void evaluate(WaitOp op, Frame &frame);

llvm::Error evaluate(OrderRunsOp op, Frame &frame);
llvm::Error evaluate(PlanRingStepOp op, Frame &frame);
llvm::Error evaluate(RingAttentionOp op, Frame &frame);

void evaluate(PlanReceivingOp op, Frame &frame);
void evaluate(PlanSendingOp op, Frame &frame);
void evaluate(SelectRowsOp op, Frame &frame);

void evaluate(AddOp op, Frame &frame);
void evaluate(ColumnSumOp op, Frame &frame);
void evaluate(DropoutOp op, Frame &frame);
void evaluate(NormOp op, Frame &frame);
void evaluate(NormGradOp op, Frame &frame);
void evaluate(RopeOp op, Frame &frame);

void evaluate(AmaxOp op, Frame &frame);
void evaluate(ComputeScaleOp op, Frame &frame);
void evaluate(QuantizeOp op, Frame &frame);
void evaluate(ReadScaleOp op, Frame &frame);
void evaluate(RecordAmaxOp op, Frame &frame);
void evaluate(UpdateScaleOp op, Frame &frame);

void evaluate(BlockQuantizeOp op, Frame &frame);
void evaluate(DequantizeOp op, Frame &frame);
void evaluate(GlobalScaleOp op, Frame &frame);
void evaluate(RequantizeOp op, Frame &frame);
void evaluate(SwizzleOp op, Frame &frame);
void evaluate(SwizzledScalesOp op, Frame &frame);

} // namespace mlir::te::interpreter

#endif // TE_LIB_INTERPRETER_FRAME_H
