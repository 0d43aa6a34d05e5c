#include "dialects/plan/Streams.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

#include <map>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::plan;

namespace {
/// The buffers that hold the bytes of one arena.
class Arena {
public:
  /// Gives `buffer` its bytes, unless one that `isLive` has any of them, which is then returned.
  BufferOp claim(BufferOp buffer, function_ref<bool(BufferOp)> isLive) {
    std::optional<uint64_t> start = buffer.getOffset();
    if (!start || buffer.getBytes() == 0)
      return {};
    uint64_t end = *start + buffer.getBytes();
    for (auto next = byEnd.upper_bound(*start);
         next != byEnd.end() && next->second.getOffset() < end; next = byEnd.erase(next))
      if (isLive(next->second))
        return next->second;
    byEnd[end] = buffer;
    return {};
  }

private:
  std::map<uint64_t, BufferOp> byEnd;
};
} // namespace

static LogicalResult reportOverlap(BufferOp buffer, BufferOp other, StringRef reason) {
  InFlightDiagnostic error = buffer.emitOpError("shares bytes with ") << reason;
  error.attachNote(other.getLoc()) << "the other buffer";
  return error;
}

LogicalResult EntryOp::verifyRegions() {
  for (Operation &op : *getBody()) {
    // (C1)
    if (op.getDialect() != (*this)->getDialect())
      return op.emitOpError("cannot be in a te_plan.entry, which holds only te_plan ops");
    // (C5)
    if (failed(verifyCounts(&op)))
      return failure();
  }

  StreamOrder order(*this);
  if (failed(verifyOrder(order)))
    return failure();

  auto uses = getBufferUses(order);
  Arena workspace, saved;
  DenseMap<StringAttr, BufferOp> tensors;
  for (auto &[buffer, use] : uses) {
    bool inWorkspace = buffer.getSpace() == Space::Workspace;
    // (C2)
    auto isLive = [&](BufferOp other) { return !inWorkspace || use.overlaps(uses[other]); };
    if (BufferOp other = buffer.getSpace() == Space::Tensor
                             ? std::exchange(tensors[buffer.getNameAttr()], buffer)
                             : (inWorkspace ? workspace : saved).claim(buffer, isLive))
      return reportOverlap(buffer, other,
                           "a buffer that is live at command " + std::to_string(use.first));
    // (C3)
    if (inWorkspace && use.readFirst)
      return buffer.emitOpError("is read by command ") << use.first << " before any writes it";
  }
  return success();
}

/// (C4) of all the entries in `module`.
static LogicalResult verifySavedBuffers(Block *module) {
  Arena arena;
  DenseMap<StringAttr, BufferOp> byName;
  for (EntryOp entry : module->getOps<EntryOp>()) {
    for (BufferOp buffer : entry.getOps<BufferOp>()) {
      if (buffer.getSpace() != Space::Saved)
        continue;
      BufferOp first = byName.try_emplace(buffer.getNameAttr(), buffer).first->second;
      if (buffer.getBytes() != first.getBytes() || buffer.getOffset() != first.getOffset())
        return first.emitOpError("differs in size or offset from another saved ")
               << buffer.getNameAttr();
      if (BufferOp other =
              first == buffer ? arena.claim(buffer, [](BufferOp) { return true; }) : nullptr)
        return reportOverlap(other, buffer, "a saved value of another name");
    }
  }
  return success();
}

/// (C1) of a launch. It is checked from the entry, whose own ops are known to be sound by then.
static LogicalResult verifyKernel(LaunchOp launch, SymbolTableCollection &symbols) {
  auto kernel = symbols.lookupNearestSymbolFrom<kernel::KernelOp>(launch, launch.getKernelAttr());
  if (!kernel || !kernel.isScheduled())
    return launch.emitOpError("runs ")
           << launch.getKernelAttr() << ", which is no scheduled kernel";
  if (!llvm::equal(kernel.getBody()->getArgumentTypes(), launch->getOperandTypes()))
    return launch.emitOpError("passes (")
           << launch->getOperandTypes() << ") to a kernel that takes ("
           << kernel.getBody()->getArgumentTypes() << ")";
  return success();
}

LogicalResult EntryOp::verifySymbolUses(SymbolTableCollection &symbols) {
  // (C1)
  if (!symbols.lookupNearestSymbolFrom<func::FuncOp>(*this, getFunctionAttr()))
    return emitOpError("needs a func.func ") << getFunctionAttr() << " to give its signature";

  // The first entry answers for all.
  Block *module = (*this)->getBlock();
  if (*this == *module->op_begin<EntryOp>() && failed(verifySavedBuffers(module)))
    return failure();
  return failure(walk([&](LaunchOp launch) -> WalkResult {
                   return verifyKernel(launch, symbols);
                 }).wasInterrupted());
}

LogicalResult BufferOp::verify() {
  // (C1)
  if (getName().has_value() == (getSpace() == Space::Workspace))
    return emitOpError("must have a name unless it is in the workspace, where it has none");
  // (C2)
  std::optional<uint64_t> offset = getOffset();
  if (offset && getSpace() == Space::Tensor)
    return emitOpError("is the caller's tensor, which has no offset");
  if (offset && *offset % kArenaAlignment != 0)
    return emitOpError("has offset ") << *offset << ", which is no multiple of " << kArenaAlignment;
  return success();
}

static bool isMemory(Value value) {
  return isa_and_present<BufferOp, PieceOp>(value.getDefiningOp());
}

LogicalResult PieceOp::verify() {
  // (C1)
  if (!isMemory(getBuffer()))
    return emitOpError("must be taken from a te_plan.buffer");
  uint64_t ranks = getRanks().getSize();
  uint64_t end = llvm::SaturatingMultiplyAdd(ranks - 1, getStep(), getBytes());
  if (end > uint64_t(getMemoryBytes(getBuffer())))
    return emitOpError("ends on some rank at byte ")
           << end << " of a buffer of " << getMemoryBytes(getBuffer());
  // (C2)
  if (getShift() >= ranks)
    return emitOpError("has shift ") << getShift() << " in a group of " << ranks;
  return success();
}

LogicalResult CollectiveOp::verify() {
  // (C1)
  ArrayRef<int64_t> shifts = getShifts().value_or(ArrayRef<int64_t>());
  size_t count = getSources().size();
  if (getBytes().size() != count || getTargets().size() != count ||
      shifts.size() != (getPattern() == Pattern::Exchange ? count : 0))
    return emitOpError(
        "needs a target and a length for each source, and in an exchange alone a shift");
  // (C2)
  for (auto [source, target] : llvm::zip_equal(getSources(), getTargets()))
    if (!isMemory(source) || !isMemory(target) || source.getType() != target.getType())
      return emitOpError("needs each source and its target to be buffers of one type");
  // (C3)
  if (getCounts().empty() ? bool(getRowBytes())
                          : getPattern() != Pattern::AllToAll || getCounts().size() != 2 ||
                                !llvm::all_of(getCounts(), isMemory) || !getRowBytes() ||
                                getRowBytes()->size() != count)
    return emitOpError(
        "takes two buffers of counts, with row_bytes for each source, in an all-to-all alone");
  return success();
}

LogicalResult MatrixOp::verify() {
  // (C1)
  if (!isMemory(getBuffer()))
    return emitOpError("must be taken from a te_plan.buffer");
  // Two 4-bit codes share a byte.
  uint64_t pairBytes = getPackedBytes(getBuffer().getType().getElementType(), 2);
  if (llvm::SaturatingMultiply(getOffset(), pairBytes) > 2 * uint64_t(getMemoryBytes(getBuffer())))
    return emitOpError("starts at element ")
           << getOffset() << " of a buffer of " << getMemoryBytes(getBuffer()) << " bytes";
  return success();
}

LogicalResult ScalesOp::verify() {
  // (C1)
  if (!isMemory(getBuffer()))
    return emitOpError("must be taken from a te_plan.buffer");
  // (C2)
  bool hasPitch = getMode() == ScaleMode::Vector128;
  if (getPlace().getNumDims() != 0 || getPlace().getNumResults() != (hasPitch ? 2 : 1))
    return emitOpError("needs an offset")
           << (hasPitch ? " and a pitch" : "") << ", in terms of symbols alone";
  return success();
}

LogicalResult ZeroOp::verify() {
  if (getBuffers().empty())
    return emitOpError("clears nothing");
  BufferOp previous;
  for (Value value : getBuffers()) {
    // (C1)
    auto buffer = value.getDefiningOp<BufferOp>();
    if (!buffer || (previous && (buffer.getSpace() != previous.getSpace() ||
                                 buffer.getSpace() == Space::Tensor)))
      return emitOpError("must clear one tensor, or whole buffers of one arena");
    // (C2)
    if (std::optional<uint64_t> start = previous ? previous.getOffset() : std::nullopt;
        start && buffer.getOffset() != llvm::alignTo(*start + previous.getBytes(), kArenaAlignment))
      return emitOpError("must clear buffers that lie one after another");
    previous = buffer;
  }
  return success();
}

LogicalResult LaunchOp::verify() {
  // (C2)
  for (int64_t index : getUpdated().value_or(ArrayRef<int64_t>()))
    if (uint64_t(index) >= getInputs().size() ||
        !isa<kernel::BufferType>(getInputs()[index].getType()))
      return emitOpError("updates input ") << index << ", which is no buffer among its inputs";
  return success();
}

/// (C1) and (C2) of each library call. Null `matrices` are operands that were left out.
static LogicalResult verifyLibraryCall(Operation *op, AffineMap sizes, ArrayRef<Value> matrices) {
  if (sizes.getNumResults() != 3 || sizes.getNumDims() != 0)
    return op->emitOpError("needs three sizes, in terms of symbols alone");
  for (Value matrix : matrices)
    if (matrix && !matrix.getDefiningOp<MatrixOp>())
      return op->emitOpError("needs each matrix operand to come from a te_plan.matrix");
  return success();
}

LogicalResult GemmOp::verify() {
  return verifyLibraryCall(*this, getSizes(), {getA(), getB(), getBias(), getProduct()});
}

/// (C3) of attention.
static LogicalResult verifyGeneric(Operation *attention) {
  for (Operation &op : attention->getRegion(0).front())
    if (!isa<LaunchOp>(op) || !llvm::all_of(op.getOperands(), [&](Value value) {
          return llvm::is_contained(attention->getOperands(), value);
        }))
      return op.emitOpError("must be a launch on the operands of its attention op");
  return success();
}

LogicalResult AttentionOp::verify() {
  if (failed(verifyLibraryCall(*this, getSizes(), {getQuery(), getKey(), getValue(), getOutput()})))
    return failure();
  return verifyGeneric(*this);
}

LogicalResult AttentionGradOp::verify() {
  if (failed(verifyLibraryCall(*this, getSizes(),
                               {getQuery(), getKey(), getValue(), getOutput(), getGrad(),
                                getQueryGrad(), getKeyGrad(), getValueGrad()})))
    return failure();
  return verifyGeneric(*this);
}
