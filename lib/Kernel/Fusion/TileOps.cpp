#include "TileOps.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

/// Ops whose result is a matrix that the next op can take from registers.
static bool isProducer(Operation *op) {
  if (isRepeatable(op))
    return isa<ZerosOp>(op) || countGroups(op->getResult(0)) == 0;
  return isa<NormOp, NormGradOp, ActivationOp, ActivationGradOp, RopeOp, AddOp, DropoutOp,
             ConvertOp, CopyOp, ConcatOp, DequantizeOp, PermuteOp>(op);
}

bool kernel::isTileOp(Operation *op) {
  return isProducer(op) || isRepeatable(op) ||
         isa<QuantizeOp, BlockQuantizeOp, SwizzleOp, SwizzledScalesOp, AmaxOp, ColumnSumOp,
             GroupedColumnSumOp, RecordAmaxOp>(op);
}

bool kernel::hasPaddedRows(Value value) {
  auto quantized = dyn_cast<QuantizedType>(value.getType());
  return quantized && quantized.isGrouped();
}

bool kernel::isRepeatable(Operation *op) {
  return isa<ZerosOp, ReadScaleOp, ComputeScaleOp, GlobalScaleOp>(op);
}

bool kernel::isScaleOperand(OpOperand &operand) {
  auto tensor = dyn_cast<RankedTensorType>(operand.get().getType());
  if (!tensor || tensor.getRank() != 1)
    return tensor && tensor.getRank() == 0;
  if (isa<ReadScaleOp>(operand.getOwner()))
    return operand.getOperandNumber() != 0;
  return tensor.getElementType().isF32() && !isMatrixOperand(operand) &&
         isa<QuantizeOp, BlockQuantizeOp, ComputeScaleOp, RecordAmaxOp>(operand.getOwner());
}

bool kernel::isRehearsed(ReadScaleOp read) {
  auto amax = read.getAmax() ? read.getAmax().getDefiningOp<AmaxOp>() : nullptr;
  auto castsItsInput = [&](OpOperand &use) {
    auto cast = dyn_cast<QuantizeOp>(use.getOwner());
    return cast && &use == &cast.getScaleMutable() && cast.getInput() == amax.getInput() &&
           RowGroups::of(cast) == RowGroups::of(amax);
  };
  return amax && !amax.getHadamard() && llvm::any_of(read->getUses(), castsItsInput) &&
         llvm::all_of(read->getUses(), [&](OpOperand &use) {
           return castsItsInput(use) || use.getOwner()->hasTrait<OpTrait::IsTerminator>();
         });
}

int64_t kernel::countGroups(Value scale) {
  Shape shape = getShape(scale.getType());
  return shape.empty() ? 0 : shape.front().bound;
}

RowGroups RowGroups::of(Operation *op) {
  for (Value operand : op->getOperands())
    if (auto table = dyn_cast<GroupsType>(operand.getType()))
      return {table.getCount(), operand};
  if (auto amax = dyn_cast<AmaxOp>(op))
    return {countGroups(amax)};
  for (Type type : llvm::concat<Type>(op->getOperandTypes(), op->getResultTypes()))
    if (auto quantized = dyn_cast<QuantizedType>(type); quantized && quantized.isStacked())
      return {quantized.getGroups()};
  return {};
}

bool kernel::isMatrixOperand(OpOperand &operand) {
  Operation *op = operand.getOwner();
  unsigned index = operand.getOperandNumber();
  if (!isTileOp(op) || isRepeatable(op) || isa<RecordAmaxOp, PermuteOp>(op))
    return false;
  if (auto add = dyn_cast<AddOp>(op))
    return getShape(operand.get().getType()) == getShape(add.getType());
  if (isa<NormGradOp, ActivationGradOp>(op))
    return index < 2;
  return index == 0 || isa<ConcatOp>(op);
}

bool kernel::isStreamed(Value value) {
  auto result = dyn_cast<OpResult>(value);
  return result && result.getResultNumber() == 0 && isProducer(result.getOwner());
}

Origin::Origin(Value value) : source(value) {
  while (Operation *view = source.getDefiningOp()) {
    auto slice = dyn_cast<SliceOp>(view);
    if (slice && isa<TensorType>(slice.getType()) &&
        slice.getAxis() + 1 == getShape(slice.getType()).size())
      column += int64_t(slice.getOffset());
    else if (!isa<ReshapeOp>(view) ||
             getColumns(view->getOperand(0).getType()) != getColumns(source.getType()))
      return;
    source = view->getOperand(0);
  }
}

Matrix::Matrix(Type type) : rows(getShape(type)), columns(1) {
  if (!rows.empty() && rows.back().isFixed())
    columns = rows.pop_back_val().bound;
}

Placement::Placement(Value value) {
  View view = resolveView(value);
  source = view.source;
  offset = view.offset;
  rowStride = view.pitch;
  columnStride = 1;
  Shape shape = getShape(value.getType());
  auto quantized = dyn_cast<QuantizedType>(value.getType());
  if (quantized && quantized.isTransposed())
    std::swap(rowStride, columnStride);
  else if (!shape.empty() && !shape.back().isFixed())
    rowStride = 1;
}

std::string kernel::getShortName(Operation *op) {
  if (auto activation = dyn_cast<ActivationOp>(op))
    return stringifyActivation(activation.getKind()).str();
  if (auto grad = dyn_cast<ActivationGradOp>(op))
    return (stringifyActivation(grad.getKind()) + "_grad").str();
  return op->getName().stripDialect().str();
}
