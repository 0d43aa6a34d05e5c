// Verifiers of the ops in CollectiveOps.td, and of the attributes that they and entry values take.

#include "dialects/te/Ranks.h"
#include "dialects/te/Verify.h"
#include "te/Support/Limits.h"

using namespace mlir;
using namespace mlir::te;

LogicalResult RankGroupAttr::verify(EmitError emitError, StringRef name, int64_t size) {
  // C1
  if (name.empty())
    return emitError() << "a group of ranks needs a name";
  // C2
  if (size < 1 || size > limits::kGroupRanks)
    return emitError() << "the group \"" << name << "\" has " << size
                       << " ranks, but must have from 1 to " << limits::kGroupRanks;
  return success();
}

LogicalResult te::verifySharding(EmitError emitError, Attribute sharding, Type type) {
  auto splits = dyn_cast<ArrayAttr>(sharding);
  if (!splits || !llvm::all_of(splits, llvm::IsaPred<SplitAttr>) || !isa<RankedTensorType>(type))
    return emitError() << "has te.sharding = " << sharding
                       << ", but that is a list of #te.split, on a tensor that is not quantized";
  Shape shape = getShape(type);
  DenseSet<StringRef> groups;
  for (Attribute element : llvm::reverse(splits)) {
    auto split = cast<SplitAttr>(element);
    // C1
    int64_t axis = split.getAxis();
    if (axis < 0 || axis >= std::ssize(shape) || !shape[axis].isFixed())
      return emitError() << "is split along axis " << axis << ", which is no fixed dimension of "
                         << describe(getShape(type));
    // C2
    ArrayRef<int64_t> parts = split.getParts();
    auto fits = [&](int64_t part) { return part > 0 && part <= shape[axis].bound; };
    if (!parts.empty() && (!llvm::all_of(parts, fits) || llvm::sum_of(parts) != shape[axis].bound))
      return emitError() << "is split in the parts [" << parts
                         << "], but they must be positive and add up to the " << shape[axis].bound
                         << " elements that a rank has along axis " << axis;
    // C3
    if (!groups.insert(split.getRanks().getName()).second)
      return emitError() << "is split over \"" << split.getRanks().getName() << "\" twice";
    shape = getWholeShape(shape, split);
  }
  return success();
}

/// R1 and R2, with G1 to G3.
static LogicalResult verifyTransfer(Operation *op) {
  if (failed(verifyBounded(op)))
    return failure();
  // R1
  for (Type type : llvm::concat<Type>(SmallVector<Type>(op->getOperandTypes()),
                                      SmallVector<Type>(op->getResultTypes())))
    if (!isFixed(getShape(type)))
      return op->emitOpError() << "has a tensor of shape " << describe(getShape(type))
                               << ", but ranks exchange only tensors of fixed sizes";
  // R2
  if (isStarted(op) && !llvm::all_of(op->getUsers(), llvm::IsaPred<WaitOp>))
    return op->emitOpError() << "is only started, so its results may go only to te.wait";
  return success();
}

/// R3 to R5.
static LogicalResult verifyDivisible(Operation *op, StringRef name, Value whole) {
  RankGroupAttr ranks = getRanks(op);
  Shape shape = getShape(whole);
  // R3
  if (shape.empty() || shape.front().bound % ranks.getSize() != 0)
    return op->emitOpError() << name << " has shape " << describe(shape)
                             << ", but its dimension 0 must be a multiple of the "
                             << ranks.getSize() << " ranks of \"" << ranks.getName() << "\"";
  auto quantized = dyn_cast<QuantizedType>(whole.getType());
  if (!quantized)
    return success();
  // R4
  if (shape.size() < 2 || (quantized.getSwizzled() && !isa<ChunkOp>(op)))
    return op->emitOpError() << name << " has type " << quantized
                             << ", but must have rows, and scales that are not swizzled";
  // R5
  int64_t rows = getMaxRows(quantized) / ranks.getSize();
  if (!quantized.isPerTensor() && rows % quantized.getBlockRows() != 0)
    return op->emitOpError() << name << " has chunks of " << rows << " rows, which cut blocks of "
                             << quantized.getBlockRows() << "; quantize after the transfer";
  return success();
}

static LogicalResult verifyChunk(Operation *op, StringRef chunkName, Value chunk,
                                 StringRef wholeName, Value whole) {
  if (failed(verifyTransfer(op)) || failed(verifyDivisible(op, wholeName, whole)))
    return failure();
  return expectType(op, chunkName, chunk, getChunkType(whole.getType(), getRanks(op).getSize()),
                    "that of a chunk of " + wholeName);
}

static LogicalResult verifySameType(Operation *op) {
  if (failed(verifyTransfer(op)))
    return failure();
  for (auto [input, result] : llvm::zip_equal(op->getOperands(), op->getResults()))
    if (failed(expectType(op, "result", result, input.getType(), "that of input")))
      return failure();
  return success();
}

LogicalResult AllGatherOp::verify() {
  // C1
  return verifyChunk(*this, "input", getInput(), "result", getResult());
}

LogicalResult ReduceScatterOp::verify() {
  // C1
  return verifyChunk(*this, "result", getResult(), "input", getInput());
}

LogicalResult AllReduceOp::verify() {
  // C1
  return verifySameType(*this);
}

LogicalResult AllToAllOp::verify() {
  // C1, C2
  return success(succeeded(verifySameType(*this)) &&
                 succeeded(verifyDivisible(*this, "input", getInput())));
}

LogicalResult AllToAllVOp::verify() {
  // C1, C2
  if (failed(verifyTransfer(*this)) ||
      failed(expectType(*this, "result", getResult(), getInput().getType(), "that of input")) ||
      failed(verifyDivisible(*this, "input", getInput())))
    return failure();
  if (auto quantized = dyn_cast<QuantizedType>(getType());
      getShape(getInput()).size() < 2 || (quantized && quantized.isColumnwise()))
    return emitOpError() << "input has type " << getType()
                         << ", but must have rows, and not be columnwise";
  // C3
  if (Shape counts = getShape(getSent());
      counts.size() != 1 || counts.front().bound % getRanks().getSize() != 0)
    return emitOpError() << "sent has shape " << describe(counts)
                         << ", but must be a vector with equally many counts for each of "
                         << getRanks().getSize() << " ranks";
  return expectType(*this, "received", getReceived(), getSent().getType(), "that of sent");
}

LogicalResult RingExchangeOp::verify() {
  // C1
  size_t count = getInputs().size();
  if (count == 0 || getShifts().size() != count || getNumResults() != count)
    return emitOpError() << "has " << count << " inputs, " << getShifts().size() << " shifts and "
                         << getNumResults() << " results, but needs equally many, and at least one";
  // C2
  return verifySameType(*this);
}

LogicalResult WaitOp::verify() {
  // C1
  if (!isStarted(getInput().getDefiningOp()))
    return emitOpError() << "waits for a value that is no result of a collective with `start`";
  // C2
  return verifySameType(*this);
}

LogicalResult FanOutOp::verify() {
  // C1
  return verifySameType(*this);
}

LogicalResult ChunkOp::verify() {
  // C2
  if (auto quantized = dyn_cast<QuantizedType>(getInput().getType());
      quantized && quantized.isColumnwise())
    return emitOpError() << "cuts a columnwise tensor along its direction; cut before quantizing";
  // C1
  return verifyChunk(*this, "result", getResult(), "input", getInput());
}

LogicalResult AssembleOp::verify() {
  // C1
  if (std::ssize(getInputs()) != getRanks().getSize())
    return emitOpError() << "has " << getInputs().size()
                         << " inputs, but needs one for each of the " << getRanks().getSize()
                         << " ranks";
  // C2
  for (Value input : getInputs())
    if (failed(verifyChunk(*this, "input", input, "result", getResult())))
      return failure();
  return success();
}

LogicalResult SplitSeedOp::verify() {
  // C1
  if (failed(verifyShapes(*this)) ||
      failed(expectShape(*this, "seed", getSeed(), Dim{2}, "a seed and an offset")))
    return failure();
  // C2
  if (int64_t size = getColumns(getType()); size % 2 != 0)
    return emitOpError() << "result has " << size << " elements, but needs two for each seed";
  return success();
}

/// C1 of both plans, and that `sources` is a matrix.
static LogicalResult verifyPlan(Operation *op, Value sources, Value places) {
  if (failed(verifyTransfer(op)))
    return failure();
  for (Value rows : {sources, places})
    if (getMaxElements(getShape(rows)) > limits::kExtent)
      return op->emitOpError() << "numbers " << describe(getShape(rows))
                               << " rows, but an index must be below 2^31";
  if (getShape(sources).size() != 2)
    return op->emitOpError() << "sources has shape " << describe(getShape(sources))
                             << ", but must be [ranks, capacity]";
  return success();
}

LogicalResult PlanSendingOp::verify() {
  // C1, C2
  if (failed(verifyPlan(*this, getSources(), getPlaces())))
    return failure();
  Shape experts = getShape(getGroupSizes());
  int64_t ranks = getShape(getSources()).front().bound;
  if (experts.size() != 1 || experts.front().bound % ranks != 0)
    return emitOpError() << "group_sizes has shape " << describe(experts)
                         << ", but must be a vector with equally many experts for each of " << ranks
                         << " ranks";
  // C3
  return success(succeeded(expectShape(*this, "kept", getKept(), experts, "that of group_sizes")) &&
                 succeeded(expectShape(*this, "dropped", getDropped(), Dim{1}, "one element")));
}

LogicalResult PlanReceivingOp::verify() {
  // C1, C2
  Shape buffer =
      succeeded(verifyPlan(*this, getSources(), getPlaces())) ? getShape(getSources()) : Shape();
  if (buffer.empty() ||
      failed(expectShape(*this, "places", getPlaces(), buffer, "that of sources")))
    return failure();
  // C3
  Shape experts = getShape(getGroupSizes());
  if (experts.size() != 1)
    return emitOpError() << "group_sizes has shape " << describe(experts)
                         << ", but must be a vector";
  return expectShape(*this, "counts", getCounts(),
                     Dim{buffer.front().bound * experts.front().bound},
                     "an element for each rank and expert");
}

LogicalResult SelectRowsOp::verify() {
  if (failed(verifyShapes(*this, {getInput(), getResult()})))
    return failure();
  // C1
  Shape shape = getShape(getSources());
  shape.push_back({getColumns(getInput().getType())});
  if (failed(expectType(*this, "result", getResult(),
                        getTensorType(shape, getInput().getType().getElementType()),
                        "a row of input for each element of sources")))
    return failure();
  // C2
  return expectShape(*this, "places", getPlaces(), getRowShape(getInput().getType()),
                     "an element for each row of input");
}
