// Verifiers of the ops in ScalingOps.td.

#include "dialects/te/Verify.h"

using namespace mlir;
using namespace mlir::te;

static LogicalResult verifyCounts(Operation *op, Value counts) {
  return counts ? expectShape(op, "counts", counts, Dim{kNumCounts}, "three elements") : success();
}

LogicalResult QuantizeOp::verify() {
  // C5
  if (failed(verifyShapes(*this, {getInput()})) || failed(verifyCounts(*this, getCounts())))
    return failure();
  if (!llvm::all_of(getCopies().getTypes(), llvm::IsaPred<QuantizedType>))
    return emitOpError() << "gives counts before its last result; put them after the copies";
  // C1
  auto countCopies = [&](Direction direction) {
    return llvm::count_if(getCopies().getTypes(), [&](Type copy) {
      return cast<QuantizedType>(copy).getDirection() == direction;
    });
  };
  int64_t rowwise = countCopies(Direction::Rowwise);
  int64_t columnwise = countCopies(Direction::Columnwise);
  if (std::max(rowwise, columnwise) != 1)
    return emitOpError() << "gives " << rowwise << " rowwise and " << columnwise
                         << " columnwise copies, but must give one of either or one of each";
  // C2
  for (Value copy : getCopies())
    if (failed(expectShape(*this, "a copy", copy, getShape(getInput()), "that of input")))
      return failure();
  // C3
  Type first = getElementType(getCopies().front().getType());
  Type last = getElementType(getCopies().back().getType());
  if (first != last)
    return emitOpError() << "gives " << first << " and " << last
                         << ", but copies must have one format; use two ops";
  for (Value copy : getCopies())
    if (failed(verifyGroups(*this, getGroups(), copy)) ||
        failed(verifyPerGroup(*this, "scale", getScale(),
                              cast<QuantizedType>(copy.getType()).getGroups())))
      return failure();
  // C4
  for (Type copy : getCopies().getTypes())
    if (!cast<QuantizedType>(copy).isPerTensor())
      return emitOpError() << "gives " << copy << ", but has one scale; use te.block_quantize";
  return success();
}

/// C1 and C4 of the two ops that derive block scales.
template <class Op>
static LogicalResult verifyBlockCast(Op op) {
  // C1
  QuantizedType copy = op.getCopy().getType();
  if (failed(expectShape(op, "copy", op.getCopy(), getShape(op.getInput()), "that of input")))
    return failure();
  if (copy.isPerTensor())
    return op.emitOpError() << "gives " << copy << ", which has no blocks; use te.quantize";
  if (failed(verifyGroups(op, op.getGroups(), op.getCopy())))
    return failure();
  // C4
  float epsilon = op.getEpsilon().convertToFloat();
  if ((epsilon != 0 || op.getPowerOfTwo()) && !copy.getScaleType().isF32())
    return op.emitOpError() << "has " << copy.getScaleType()
                            << " scales, but epsilon and power_of_two need f32; leave them out";
  return verifyEpsilon([&] { return op.emitOpError(); }, epsilon);
}

LogicalResult BlockQuantizeOp::verify() {
  if (failed(verifyShapes(*this, {getInput()})) || failed(verifyBlockCast(*this)))
    return failure();
  // C2
  QuantizedType copy = getCopy().getType();
  if (copy.isFp4() != bool(getAmax()))
    return emitOpError() << (copy.isFp4() ? "gives 4-bit codes, which need an amax; add a te.amax"
                                          : "has an amax, which only 4-bit codes use; remove it");
  if (failed(verifyPerGroup(*this, "amax", getAmax(), copy.getGroups())))
    return failure();
  // C3
  if (getSeed() && !copy.isFp4())
    return emitOpError() << "has a seed, but only 4-bit codes are rounded stochastically";
  if (getSeed() && failed(expectShape(*this, "seed", getSeed(), Dim{2}, "a seed and an offset")))
    return failure();
  if (!getSeed() && getStream() != 0)
    return emitOpError() << "has a stream but no seed; add a seed, or leave the stream out";
  // C5
  if (getHadamard() && (copy.getBlockRows() != kHadamardRows || copy.hasSquareBlocks()))
    return emitOpError() << "has " << copy.getBlockRows() << "x" << copy.getBlockColumns()
                         << " blocks, but the Hadamard transform needs 16x1";
  // C7
  if (getNanOnInfinity() && copy.isFp4())
    return emitOpError("has nan_on_infinity, which only 8-bit codes use; remove it");
  // C6
  return verifyCounts(*this, getCounts());
}

/// G4 and C3 of te.dequantize.
static LogicalResult verifyDecodable(Operation *op, Value table, TypedValue<QuantizedType> input) {
  QuantizedType type = input.getType();
  bool hasLines = !type.isPerTensor() && type.getBlockRows() == 1 && !type.isFp4();
  if (table && !type.isGrouped() && !hasLines)
    return op->emitOpError() << "has groups, but " << type
                             << " shares scales between rows; quantize it in groups";
  return verifyGroups(op, table, input, /*mayBePlain=*/true);
}

/// The constraints of te.swizzled_scales.
static LogicalResult verifySwizzledScales(Operation *op, Value table,
                                          TypedValue<QuantizedType> input, Value scales) {
  // C1
  QuantizedType type = input.getType();
  if (!table || !isa<Float8E8M0FNUType>(type.getScaleType()) || type.isColumnwise() ||
      type.isGrouped() || type.getSwizzled())
    return op->emitOpError() << "swizzles the scales of " << type
                             << ", but needs groups and rowwise MXFP8 that is neither grouped nor "
                                "swizzled";
  if (failed(verifyGroups(op, table, input, /*mayBePlain=*/true)))
    return failure();
  // C2
  return expectType(op, "the result", scales,
                    getSwizzledScalesType(type, cast<GroupsType>(table.getType())),
                    "an entry for each block of the padded rows");
}

LogicalResult SwizzledScalesOp::verify() {
  return success(succeeded(verifyShapes(*this)) &&
                 succeeded(verifySwizzledScales(*this, getGroups(), getInput(), getResult())));
}

LogicalResult DequantizeOp::verify() {
  // C1
  if (failed(verifyShapes(*this)) ||
      failed(expectShape(*this, "result", getResult(), getShape(getInput()), "that of input")))
    return failure();
  // C2
  if (getBlocksOnly() && !getInput().getType().isFp4())
    return emitOpError() << "has blocks_only, but only 4-bit codes have another factor; remove it";
  return verifyDecodable(*this, getGroups(), getInput());
}

LogicalResult RequantizeOp::verify() {
  if (failed(verifyShapes(*this)) || failed(verifyBlockCast(*this)))
    return failure();
  // C1
  if (getCopy().getType().isFp4())
    return emitOpError() << "gives 4-bit codes, which need an amax; use te.dequantize, te.amax "
                            "and te.block_quantize";
  // C2
  if (!isa<BFloat16Type, Float16Type, Float32Type>(getVia()))
    return emitOpError() << "goes via " << getVia() << ", but must go via bf16, f16 or f32";
  // C3
  if (getExtras().size() != size_t(bool(getDequantized())) + size_t(bool(getInputScales())))
    return emitOpError() << "may give only dequantized and then input_scales after its copy";
  if (getDequantized() && failed(expectShape(*this, "dequantized", getDequantized(),
                                             getShape(getInput()), "that of input")))
    return failure();
  // C5
  if (getInputScales() &&
      failed(verifySwizzledScales(*this, getGroups(), getInput(), getInputScales())))
    return failure();
  return verifyDecodable(*this, getGroups(), getInput());
}

LogicalResult SwizzleOp::verify() {
  if (failed(verifyShapes(*this)) || failed(verifyGroups(*this, getGroups(), getInput())))
    return failure();
  // C1
  QuantizedType input = getInput().getType();
  if (input.getScaleType().isF32() || input.getSwizzled())
    return emitOpError() << "takes " << input << ", but needs 8-bit scales that are not swizzled";
  if (input.isFp4() && input.isGrouped())
    return emitOpError() << "takes " << input << ", but grouped 4-bit codes cannot be swizzled";
  // C2
  return expectType(*this, "result", getResult(), input.withSwizzled(true),
                    "that of input, swizzled");
}

LogicalResult GlobalScaleOp::verify() {
  if (failed(verifyShapes(*this, {getLhs(), getRhs()})))
    return failure();
  // C1
  for (QuantizedType operand : {getLhs().getType(), getRhs().getType()}) {
    if (!operand.isFp4())
      return emitOpError() << "takes " << operand << ", but only 4-bit codes carry an amax";
    if (failed(verifyPerGroup(*this, "result", getResult(), operand.getGroups())))
      return failure();
  }
  return success();
}

LogicalResult AmaxOp::verify() {
  if (failed(verifyShapes(*this, {getInput()})) ||
      failed(verifyGroups(*this, getGroups(), getInput())))
    return failure();
  if (getGroups())
    return verifyPerGroup(*this, "result", getResult(), getGroups().getType().getCount());
  if (getType().getRank() == 0)
    return success();
  // C1
  Shape shape = getShape(getInput());
  if (shape.size() != 3 || !isFixed(shape))
    return emitOpError() << "gives a vector for " << describe(shape)
                         << ", but needs groups or three fixed sizes for that";
  return verifyPerGroup(*this, "result", getResult(), shape.front().bound);
}

LogicalResult ComputeScaleOp::verify() {
  if (failed(verifyBounded(*this)))
    return failure();
  // C1
  if (!isa<Float8E4M3FNType, Float8E5M2Type>(getFormat()))
    return emitOpError() << "format is " << getFormat() << ", but must be f8E4M3FN or f8E5M2";
  // C2
  if (failed(verifyEpsilon([&] { return emitOpError(); }, getEpsilon().convertToFloat())))
    return failure();
  // C3
  return expectShape(*this, "result", getResult(), getShape(getAmax()), "that of amax");
}

/// `values` has an element for each slot from `slot` on.
static LogicalResult verifySlot(Operation *op, Value state, int64_t slot, Value values) {
  Shape shape = getShape(state);
  int64_t count = getColumns(values.getType());
  if (isFixed(shape) && isFixed(getShape(values)) && slot >= 0 &&
      slot <= shape.front().bound - count)
    return success();
  InFlightDiagnostic error = op->emitOpError() << "slot is " << slot;
  if (!getShape(values).empty())
    error << " and on, for " << describe(getShape(values)) << " groups";
  return error << ", but must index the fixed first dimension of " << describe(shape);
}

static LogicalResult verifyLimit(Operation *op, float limit) {
  if (std::isfinite(limit) && limit > 0)
    return success();
  return op->emitOpError() << "a limit is " << limit << ", but must be finite and positive";
}

LogicalResult ReadScaleOp::verify() {
  // C2
  if ((*this)->getNumOperands() != (getLimit() ? 3 : 1))
    return emitOpError("needs a history, an amax and a limit together, or none of them");
  // C1
  int64_t slot = getSlotAttr().getInt();
  if (failed(verifyBounded(*this)) || failed(verifySlot(*this, getScales(), slot, getResult())))
    return failure();
  if (!getLimit())
    return success();
  if (failed(verifySlot(*this, getHistory(), slot, getResult())))
    return failure();
  // C3
  if (failed(expectShape(*this, "amax", getAmax(), getShape(getResult()), "that of result")))
    return failure();
  // C4
  return verifyLimit(*this, getLimit()->convertToFloat());
}

LogicalResult RecordAmaxOp::verify() {
  // C1
  if (failed(verifyBounded(*this)) ||
      failed(verifySlot(*this, getHistory(), getSlotAttr().getInt(), getAmax())))
    return failure();
  // C2
  return expectType(*this, "result", getResult(), getHistory().getType(), "that of history");
}

LogicalResult UpdateScaleOp::verify() {
  if (failed(verifyShapes(*this)))
    return failure();
  // C1
  Dim slots = getShape(getScales()).front();
  if (getShape(getHistory()).front() != slots || std::ssize(getLimits()) != slots.bound)
    return emitOpError() << "has " << slots.bound << " scales, a history of shape "
                         << describe(getShape(getHistory())) << " and " << getLimits().size()
                         << " limits, but each must have one entry for each slot";
  // C2
  if (failed(expectType(*this, "new_scales", getNewScales(), getScales().getType(),
                        "that of scales")) ||
      failed(expectType(*this, "new_history", getNewHistory(), getHistory().getType(),
                        "that of history")))
    return failure();
  // C3
  return success(
      llvm::all_of(getLimits(), [&](float limit) { return succeeded(verifyLimit(*this, limit)); }));
}
