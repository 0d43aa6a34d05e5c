#include "dialects/te/Verify.h"

#include "te/Support/Limits.h"

using namespace mlir;
using namespace mlir::te;

LogicalResult te::verifyBounded(EmitError emitError, Type type) {
  auto quantized = dyn_cast<QuantizedType>(type);
  auto tensor = quantized ? quantized.getCodes() : dyn_cast<RankedTensorType>(type);
  if (!tensor)
    return success();

  // G1
  auto dims = dyn_cast_if_present<DimsAttr>(tensor.getEncoding());
  if (tensor.getEncoding() && !dims)
    return emitError() << "has type " << type << ", but #te.dims is the only encoding; remove it";
  size_t named = dims ? dims.getNames().size() : 0;
  if (named != size_t(tensor.getNumDynamicDims()))
    return emitError() << "has type " << type << ", with " << tensor.getNumDynamicDims()
                       << " run-time sizes and " << named
                       << " names; give each '?' a name and a bound, as in "
                          "tensor<?x64xbf16, #te.dims<batch: 8>>";
  // G2
  if (tensor.getRank() > limits::kTensorRank)
    return emitError() << "has " << tensor.getRank() << " dimensions, but the limit is "
                       << limits::kTensorRank << "; merge some";
  int64_t elements = 1;
  for (Dim dim : getShape(type)) {
    if (dim.bound == 0)
      return emitError() << "has type " << type
                         << ", but fixed sizes must be positive; a run-time size may be zero";
    if (dim.bound > limits::kExtent)
      return emitError() << "has a dimension of " << dim.bound << ", but the limit is "
                         << limits::kExtent << "; split it in two";
    if (llvm::MulOverflow(elements, dim.bound, elements) || elements > limits::kElements)
      return emitError() << "has type " << type << ", but the limit is " << limits::kElements
                         << " elements; lower its sizes or bounds";
  }
  return success();
}

static SmallVector<Value> getOperandsAndResults(Operation *op) {
  SmallVector<Value> values(op->getOperands());
  llvm::append_range(values, op->getResults());
  return values;
}

static InFlightDiagnostic emitValueError(Operation *op, Value value) {
  if (value.getDefiningOp() == op)
    return op->emitOpError() << "result #" << cast<OpResult>(value).getResultNumber() << " ";
  return op->emitOpError() << "operand #"
                           << llvm::find(op->getOperands(), value) - op->operand_begin() << " ";
}

LogicalResult te::verifyKnownAttributes(Operation *op) {
  // G6
  for (NamedAttribute attribute : op->getDiscardableAttrs()) {
    if (attribute.getName().getValue().contains('.'))
      continue;
    InFlightDiagnostic error = op->emitOpError() << "has the unknown attribute "
                                                 << attribute.getName() << "; it takes ";
    ArrayRef<StringAttr> known = op->getName().getAttributeNames();
    llvm::interleaveComma(llvm::make_filter_range(
                              known, [](StringAttr name) { return name != "operandSegmentSizes"; }),
                          error);
    return error << (known.empty() ? "none" : "");
  }
  return success();
}

LogicalResult te::verifyBounded(Operation *op) {
  for (Value value : getOperandsAndResults(op))
    if (failed(verifyBounded([&] { return emitValueError(op, value); }, value.getType())))
      return failure();
  return success();
}

LogicalResult te::verifyBoundedTensors(Location location, ValueRange operands) {
  if (!llvm::all_of(operands.getTypes(), llvm::IsaPred<RankedTensorType>))
    return emitError(location) << "the op takes tensors, not " << operands.getTypes();
  return success(llvm::all_of(operands.getTypes(), [&](Type type) {
    return succeeded(verifyBounded([&] { return emitError(location) << "an operand "; }, type));
  }));
}

LogicalResult te::verifyShapes(Operation *op, ArrayRef<Value> matrices) {
  if (failed(verifyBounded(op)))
    return failure();
  for (Value value : matrices) {
    if (!value)
      continue;
    // G3
    Shape shape = getShape(value);
    if (shape.empty())
      return emitValueError(op, value) << "is a scalar, but must have at least one dimension";
    if (!shape.back().isFixed())
      return emitValueError(op, value)
             << "has shape " << describe(shape)
             << ", but its last dimension must have a fixed size; put run-time sizes first";
  }
  return success();
}

LogicalResult te::verifyShapes(Operation *op) {
  return verifyShapes(op, getOperandsAndResults(op));
}

LogicalResult te::verifyElementwiseShapes(Operation *op) {
  SmallVector<Value> values = getOperandsAndResults(op);
  llvm::erase_if(values,
                 [](Value value) { return cast<ShapedType>(value.getType()).getRank() == 0; });
  return verifyShapes(op, values);
}

LogicalResult te::expectShape(Operation *op, StringRef name, Value value, ArrayRef<Dim> expected,
                              const Twine &rule) {
  Shape shape = getShape(value);
  if (ArrayRef(shape) == expected)
    return success();
  return op->emitOpError() << name << " has shape " << describe(shape) << ", but must have " << rule
                           << ": " << describe(expected);
}

LogicalResult te::expectType(Operation *op, StringRef name, Value value, Type expected,
                             const Twine &rule) {
  if (value.getType() == expected)
    return success();
  return op->emitOpError() << name << " has type " << value.getType() << ", but must have " << rule
                           << ": " << expected;
}

LogicalResult te::verifyGroups(Operation *op, Value table, Value matrix, bool mayBePlain) {
  auto quantized = dyn_cast<QuantizedType>(matrix.getType());
  bool isRagged = quantized && quantized.isRagged();
  if (!table) {
    if (isRagged)
      return op->emitOpError() << "has no groups, but " << quantized
                               << " needs them; add its table";
    return success();
  }
  auto groups = cast<GroupsType>(table.getType());
  if (quantized && (isRagged ? quantized.getGroups() != groups.getCount()
                             : quantized.isStacked() || !mayBePlain))
    return op->emitOpError() << "has " << groups.getCount() << " groups, but " << quantized
                             << " does not; give it `groups " << groups.getCount() << "`";
  if (!haveSameCount(getShape(groups.getRows()), getRowShape(matrix.getType())))
    return op->emitOpError() << "has groups of " << describe(getShape(groups.getRows()))
                             << " rows, but must have groups of the rows of "
                             << describe(getShape(matrix));
  return success();
}

LogicalResult te::verifyPerGroup(Operation *op, StringRef name, Value value, int64_t groups) {
  if (!value)
    return success();
  return expectShape(op, name, value, getShape(getPerGroupType(op->getContext(), groups)),
                     groups == 0 ? "that of a scalar" : "one element for each group");
}

LogicalResult te::verifyEpsilon(EmitError emitError, float epsilon) {
  if (std::isfinite(epsilon) && epsilon >= 0)
    return success();
  return emitError() << "epsilon is " << epsilon << ", but must be finite and not negative";
}

std::string te::describe(ArrayRef<Dim> shape) {
  std::string text;
  llvm::raw_string_ostream os(text);
  os << '[';
  llvm::interleaveComma(shape, os, [&](Dim dim) {
    if (!dim.isFixed())
      os << dim.name.getValue() << ": ";
    os << dim.bound;
  });
  os << ']';
  return text;
}

LogicalResult te::verifyProductTypes(Operation *op, Value lhs, Value rhs, Value result) {
  Type first = getElementType(lhs.getType()), second = getElementType(rhs.getType());
  Type product = getElementType(result.getType());
  if (first != second || (product != first && !product.isF32()))
    return op->emitOpError() << "multiplies " << first << " by " << second << " into " << product
                             << ", but must have operands of one type and a result of that type or "
                                "f32; add a te.convert";
  return success();
}

LogicalResult te::verifyScaledFactors(Operation *op, QuantizedType lhs, QuantizedType rhs) {
  if (isa<Float8E5M2Type>(getElementType(lhs)) && isa<Float8E5M2Type>(getElementType(rhs)))
    return op->emitOpError() << "has two f8E5M2 operands, but at most one may be; use f8E4M3FN";
  if (lhs.isPerTensor() != rhs.isPerTensor() || lhs.getScaleType() != rhs.getScaleType())
    return op->emitOpError() << "multiplies " << lhs << " by " << rhs
                             << ", but both must be scaled in one way; use one recipe for both";
  return success();
}
