// Verifiers of the ops in ScalingOps.td.

#include "dialects/te/Verify.h"

using namespace mlir;
using namespace mlir::te;

LogicalResult QuantizeOp::verify() {
  if (failed(verifyShapes(*this, {getInput()})))
    return failure();
  // C1
  auto countCopies = [&](Direction direction) {
    return llvm::count_if(getResultTypes(), [&](Type copy) {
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
  return success();
}

LogicalResult DequantizeOp::verify() {
  if (failed(verifyShapes(*this)))
    return failure();
  // C1
  return expectShape(*this, "result", getResult(), getShape(getInput()), "that of input");
}

LogicalResult AmaxOp::verify() { return verifyShapes(*this, {getInput()}); }

LogicalResult ComputeScaleOp::verify() {
  if (failed(verifyBounded(*this)))
    return failure();
  // C1
  if (!isa<Float8E4M3FNType, Float8E5M2Type>(getFormat()))
    return emitOpError() << "format is " << getFormat() << ", but must be f8E4M3FN or f8E5M2";
  // C2
  return verifyEpsilon([&] { return emitOpError(); }, getEpsilon().convertToFloat());
}

static LogicalResult verifySlot(Operation *op, Value state, int64_t slot) {
  Shape shape = getShape(state);
  if (isFixed(shape) && slot >= 0 && slot < shape.front().bound)
    return success();
  return op->emitOpError() << "slot is " << slot << ", but must index the fixed first dimension of "
                           << describe(shape);
}

LogicalResult ReadScaleOp::verify() {
  if (failed(verifyBounded(*this)))
    return failure();
  // C1
  return verifySlot(*this, getScales(), getSlotAttr().getInt());
}

LogicalResult RecordAmaxOp::verify() {
  // C1
  if (failed(verifyBounded(*this)) ||
      failed(verifySlot(*this, getHistory(), getSlotAttr().getInt())))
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
  for (float limit : getLimits())
    if (!std::isfinite(limit) || limit <= 0)
      return emitOpError() << "a limit is " << limit << ", but must be finite and positive";
  return success();
}
