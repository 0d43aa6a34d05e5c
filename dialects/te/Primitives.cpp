// The verifiers and result types of the ops in Primitives.td, but for te.map.

#include "dialects/te/Scalar.h"
#include "dialects/te/Verify.h"

using namespace mlir;
using namespace mlir::te;

static LogicalResult inferFloats(SmallVectorImpl<Type> &types, MLIRContext *context,
                                 ArrayRef<Dim> shape) {
  types.push_back(getTensorType(shape, Float32Type::get(context)));
  return success();
}

template <class Adaptor>
static LogicalResult verifyInferable(std::optional<Location> location, Adaptor op,
                                     size_t operands) {
  if (op.getOperands().size() != operands)
    return emitOptionalError(location, "the op takes ", operands, " operands, not ",
                             op.getOperands().size());
  Location known = location.value_or(op.getOperands().front().getLoc());
  return success(succeeded(verifyBoundedTensors(known, op.getOperands())) &&
                 succeeded(op.verify(known)));
}

static bool haveOneShape(TypeRange inferred, TypeRange stated) {
  return getShape(inferred.front()) == getShape(stated.front());
}

/// Says more than the check that comes with inferred types.
template <class Op>
static LogicalResult verifyResultShape(Op op, const Twine &rule) {
  SmallVector<Type, 1> types;
  if (failed(Op::inferReturnTypes(op.getContext(), op.getLoc(), typename Op::Adaptor(op), types)))
    return failure();
  return expectShape(op, "result", op.getResult(), getShape(types.front()), rule);
}

static LogicalResult verifyDivides(Operation *op, StringRef name, int64_t width, Value input) {
  int64_t columns = getColumns(input.getType());
  if (width > 0 && columns % width == 0)
    return success();
  return op->emitOpError() << name << " is " << width << ", but must divide the " << columns
                           << " columns of input";
}

LogicalResult ReduceOp::inferReturnTypes(MLIRContext *context, std::optional<Location> location,
                                         Adaptor op, SmallVectorImpl<Type> &types) {
  if (failed(verifyInferable(location, op, /*operands=*/1)))
    return failure();
  Type input = op.getInput().getType();
  auto width = int64_t(op.getWidth().value_or(getColumns(input)));
  if (width <= 0)
    return emitOptionalError(location, "width is ", width, ", but must be positive");
  Shape shape;
  if (op.getScope() == ReductionScope::PerColumn)
    shape = {Dim{width}};
  if (op.getScope() == ReductionScope::PerRow) {
    shape = getRowShape(input);
    shape.push_back({getColumns(input) / width});
  }
  return inferFloats(types, context, shape);
}

bool ReduceOp::isCompatibleReturnTypes(TypeRange a, TypeRange b) { return haveOneShape(a, b); }

LogicalResult ReduceOp::verify() {
  bool isTotal = getScope() == ReductionScope::Scalar;
  if (failed(isTotal ? verifyBounded(*this) : verifyShapes(*this, {getInput()})))
    return failure();
  // C1
  if (getWidth() && isTotal)
    return emitOpError("has a width, but a scalar result takes none");
  if (getWidth() && failed(verifyDivides(*this, "width", getWidthAttr().getInt(), getInput())))
    return failure();
  // C2
  if (getScope() == ReductionScope::PerColumn && getInput().getType().getRank() < 2)
    return emitOpError("needs rows for a result per_column; reshape the vector to a matrix");
  // C3
  return verifyResultShape(*this,
                           "what " + stringifyReductionScope(getScope()) + " leaves of input");
}

LogicalResult ConstantOp::verify() {
  if (failed(verifyBounded(*this)))
    return failure();
  auto list = dyn_cast<DenseF32ArrayAttr>(getValue());
  // C1
  Type given = list ? list.getElementType() : cast<TypedAttr>(getValue()).getType();
  if (given != getScalarType(getType()))
    return emitOpError() << "has a value of type " << given << ", but " << getType() << " takes "
                         << getScalarType(getType());
  // C2
  return list ? expectShape(*this, "result", getResult(), Dim{list.getSize()}, "that of the list")
              : success();
}

LogicalResult IotaOp::verify() {
  if (failed(verifyBounded(*this)))
    return failure();
  // C1
  if (std::cmp_less(getAxis(), getType().getRank()))
    return success();
  return emitOpError() << "axis is " << getAxisAttr().getInt() << ", but the result has "
                       << getType().getRank() << " dimensions";
}

LogicalResult RandomBitsOp::verify() {
  if (failed(verifyShapes(*this, {getResult()})))
    return failure();
  // C1
  return expectShape(*this, "seed", getSeed(), Dim{2}, "a seed and an offset");
}

LogicalResult RotateHalfOp::inferReturnTypes(MLIRContext *context, std::optional<Location> location,
                                             Adaptor op, SmallVectorImpl<Type> &types) {
  if (failed(verifyInferable(location, op, /*operands=*/1)))
    return failure();
  return inferFloats(types, context, getShape(op.getInput()));
}

bool RotateHalfOp::isCompatibleReturnTypes(TypeRange a, TypeRange b) { return haveOneShape(a, b); }

LogicalResult RotateHalfOp::verify() {
  // C1
  int64_t head = getHeadDimAttr().getInt();
  if (failed(verifyShapes(*this)) || failed(verifyDivides(*this, "head_dim", head, getInput())))
    return failure();
  // C2
  int64_t rotary = getRotaryDimAttr().getInt(), distance = getDistanceAttr().getInt();
  if (rotary < 2 || rotary > head || distance < 1 || distance > rotary ||
      rotary % (2 * distance) != 0)
    return emitOpError() << "rotary_dim is " << rotary << ", but must be from 2 to head_dim, and "
                         << "a multiple of twice the distance of " << distance;
  // C3
  return verifyResultShape(*this, "that of input");
}

static Shape getRowsOf(Value indices, Value columns) {
  Shape shape = getShape(indices);
  shape.push_back({getColumns(columns.getType())});
  return shape;
}

LogicalResult GatherRowsOp::inferReturnTypes(MLIRContext *context, std::optional<Location> location,
                                             Adaptor op, SmallVectorImpl<Type> &types) {
  if (failed(verifyInferable(location, op, /*operands=*/2)))
    return failure();
  return inferFloats(types, context, getRowsOf(op.getIndices(), op.getTable()));
}

bool GatherRowsOp::isCompatibleReturnTypes(TypeRange a, TypeRange b) { return haveOneShape(a, b); }

LogicalResult GatherRowsOp::verify() {
  if (failed(verifyBounded(*this)))
    return failure();
  // C1
  if (Shape shape = getShape(getTable()); shape.size() != 2 || !isFixed(shape))
    return emitOpError() << "table has shape " << describe(shape)
                         << ", but must have two dimensions of fixed sizes";
  // C2
  return verifyResultShape(*this, "that of indices, and the columns of table");
}

LogicalResult ScatterAddRowsOp::inferReturnTypes(MLIRContext *context,
                                                 std::optional<Location> location, Adaptor op,
                                                 SmallVectorImpl<Type> &types) {
  if (failed(verifyInferable(location, op, /*operands=*/2)))
    return failure();
  return inferFloats(types, context,
                     {Dim{int64_t(op.getRows())}, Dim{getColumns(op.getUpdates().getType())}});
}

bool ScatterAddRowsOp::isCompatibleReturnTypes(TypeRange a, TypeRange b) {
  return haveOneShape(a, b);
}

LogicalResult ScatterAddRowsOp::verify() {
  // C1
  if (failed(verifyShapes(*this, {getUpdates(), getResult()})) ||
      failed(expectShape(*this, "updates", getUpdates(), getRowsOf(getIndices(), getUpdates()),
                         "that of indices, and its own columns")))
    return failure();
  // C2
  return expectShape(*this, "result", getResult(),
                     {Dim{getRowsAttr().getInt()}, Dim{getColumns(getUpdates().getType())}},
                     "`rows` rows and the columns of updates");
}

LogicalResult StopGradientOp::verify() { return verifyBounded(*this); }
