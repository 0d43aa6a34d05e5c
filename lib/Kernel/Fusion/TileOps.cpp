#include "TileOps.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

bool kernel::isTileOp(Operation *op) { return isa<DimensionMappingOpInterface>(op); }

Mapping kernel::getMapping(OpOperand &operand) {
  auto op = dyn_cast<DimensionMappingOpInterface>(operand.getOwner());
  return op ? op.getOperandMapping(operand) : Mapping::Opaque;
}

Mapping kernel::getMapping(OpResult result) {
  auto op = dyn_cast<DimensionMappingOpInterface>(result.getOwner());
  return op ? op.getResultMapping(result) : Mapping::Opaque;
}

bool kernel::needsTransposedBody(Operation *op) {
  if (auto amax = dyn_cast<AmaxOp>(op))
    return amax.getHadamard();
  auto quantize = dyn_cast<BlockQuantizeOp>(op);
  if (!quantize)
    return false;
  QuantizedType type = quantize.getCopy().getType();
  return type.isTransposed() && (!type.getScaleType().isF32() || !type.hasSquareBlocks());
}

bool kernel::hasPaddedRows(Value value) {
  auto quantized = dyn_cast<QuantizedType>(value.getType());
  return quantized && quantized.isGrouped();
}

bool kernel::isRepetition(Operation *op) {
  auto concat = dyn_cast<ConcatOp>(op);
  return concat && concat.getAxis() > 0 &&
         int64_t(concat.getAxis()) + 1 == concat.getType().getRank() &&
         llvm::all_equal(concat.getInputs()) && isa<BlockArgument>(concat.getInputs().front());
}

bool kernel::isRepeatable(Operation *op) {
  return isGenerator(op) || (isTileOp(op) && getMapping(op->getResult(0)) == Mapping::Scalar &&
                             llvm::none_of(op->getOpOperands(), isMatrixOperand));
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

bool kernel::isRehearsedAmax(OpOperand &operand) {
  auto read = dyn_cast<ReadScaleOp>(operand.getOwner());
  return read && operand.get() == read.getAmax() && isRehearsed(read);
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

static bool hasRows(Mapping mapping) {
  return mapping == Mapping::Full || mapping == Mapping::PerRow;
}

bool kernel::isMatrixOperand(OpOperand &operand) { return hasRows(getMapping(operand)); }

bool kernel::isStreamed(Value value) {
  auto result = dyn_cast<OpResult>(value);
  return result && isa<TensorType>(value.getType()) && hasRows(getMapping(result));
}

Origin::Origin(Value value) : source(value) {
  while (Operation *view = source.getDefiningOp()) {
    auto slice = dyn_cast<SliceOp>(view);
    if (slice && isa<TensorType>(slice.getType()) &&
        slice.getAxis() + 1 == getShape(slice.getType()).size())
      column += int64_t(slice.getOffset());
    else if (!isa<ReshapeOp>(view) ||
             Matrix(view->getOperand(0).getType()).columns != Matrix(source.getType()).columns)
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
  if (auto label = op->getAttrOfType<StringAttr>(kLabelAttr))
    return label.str();
  return op->getName().stripDialect().str();
}
