#include "LowerCollectives.h"

#include "dialects/kernel/Annotations.h"
#include "dialects/te/Ranks.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::te;

/// What kernels and libraries expect of every buffer.
constexpr int64_t kBufferAlignment = 16;

static int64_t wrapShift(int64_t shift, RankGroupAttr ranks) {
  return llvm::mod(shift, ranks.getSize());
}

static bool canStayInWhole(const ChunkLayout &layout) {
  return layout.isContiguous() && !layout.isShared() && layout.step % kBufferAlignment == 0;
}

bool CollectiveLowering::handles(Operation *op) {
  return isCollective(op) || isa<WaitOp, ChunkOp, AssembleOp>(op);
}

void CollectiveLowering::bypassWaits(func::FuncOp function) {
  for (WaitOp wait : function.getOps<WaitOp>())
    wait.replaceAllUsesWith(wait.getInput());
}

void CollectiveLowering::assembleInPlace(func::FuncOp function) {
  for (AssembleOp op : function.getOps<AssembleOp>()) {
    RankGroupAttr ranks = op.getRanks();
    for (auto [part, layout] : llvm::enumerate(getChunkLayouts(op.getType(), ranks.getSize()))) {
      for (auto [shift, input] : llvm::enumerate(op.getInputs())) {
        EntryMemory::Place place{op, ranks, int64_t(shift), layout.step, layout.getReach()};
        if (op->hasAttr(kWrittenInPlaceAttr))
          memory.pinInWhole(input, part, place);
        // What computes a chunk may write all of its padding.
        else if (canStayInWhole(layout) && layout.ownBytes == layout.step)
          memory.placeInWhole(input, part, place);
      }
    }
  }
}

LogicalResult CollectiveLowering::lower(Operation *op) {
  if (auto wait = dyn_cast<WaitOp>(op)) {
    Operation *started = wait.getInput().getDefiningOp();
    emit(started, std::exchange(pending[started], {}));
    return success();
  }
  for (Value operand : op->getOperands())
    if (operand.getDefiningOp<SliceOp>())
      return op->emitOpError("takes a slice, but needs a whole tensor; run te-legalize, and slice "
                             "a quantized tensor before its cast or after this op");

  if (auto chunk = dyn_cast<ChunkOp>(op))
    return lowerChunk(chunk);
  TypeSwitch<Operation *>(op)
      .Case(
          [&](AllGatherOp gather) { lowerChunked(op, plan::Pattern::AllGather, gather.getType()); })
      .Case<AllToAllOp, AllToAllVOp>(
          [&](auto trade) { lowerChunked(op, plan::Pattern::AllToAll, trade.getType()); })
      .Case([&](ReduceScatterOp scatter) {
        lowerChunked(op, plan::Pattern::ReduceScatter, scatter.getInput().getType());
      })
      .Case([&](AllReduceOp reduce) {
        emit(op,
             reduce.getKind() == Reduction::Sum ? plan::Pattern::AllReduceSum
                                                : plan::Pattern::AllReduceMax,
             {{memory.getBuffers(reduce.getInput()).front(), memory.getBuffers(reduce).front(),
               getStorage(reduce.getType()).front().bytes}});
      })
      .Case([&](RingExchangeOp exchange) { lowerExchange(exchange); })
      .Case([&](AssembleOp assemble) { lowerAssemble(assemble); });
  return memory.recordAccesses(op);
}

void CollectiveLowering::lowerChunked(Operation *op, plan::Pattern pattern, Type whole) {
  int64_t ranks = getRanks(op).getSize();
  Value input = op->getOperand(0), result = op->getResult(0);
  SmallVector<Transfer> transfers;
  Copies before, after;
  for (auto [part, layout] : llvm::enumerate(getChunkLayouts(whole, ranks))) {
    if (layout.isShared()) {
      share(input, result, part, after);
      continue;
    }
    Value source = memory.getBuffer(input, part), target = memory.getBuffer(result, part);
    if (layout.isContiguous()) {
      // A block of scales may serve several rows.
      auto quantized = dyn_cast<QuantizedType>(whole);
      bool hasRows = !quantized || part == kCodesPart || quantized.getBlockRows() == 1;
      int64_t rowBytes =
          isa<AllToAllVOp>(op) && hasRows ? layout.length * ranks / getMaxRows(whole) : 0;
      transfers.push_back({source, target, layout.length, /*shift=*/0, rowBytes});
      continue;
    }

    // Each chunk travels as a value of its own.
    auto inWhole = [&](Value buffer) {
      return LineCopy::Side{buffer, layout.step, layout.wholePitch};
    };
    auto apart = [&](Value buffer) {
      return LineCopy::Side{buffer, layout.ownBytes, layout.ownPitch};
    };
    if (pattern == plan::Pattern::AllToAll) {
      Value packed = stage(source, ranks * layout.ownBytes);
      before.lines.push_back({inWhole(source), apart(packed), ranks, layout.lines, layout.length});
      source = packed;
    }
    Value received = stage(target, ranks * layout.ownBytes);
    transfers.push_back({source, received, layout.ownBytes});
    after.lines.push_back({apart(received), inWhole(target), ranks, layout.lines, layout.length});
    if (layout.padsWhole)
      after.cleared.push_back(target);
  }
  emit(op, before);
  emit(op, pattern, transfers);
  if (isStarted(op))
    pending[op] = std::move(after);
  else
    emit(op, after);
}

void CollectiveLowering::lowerExchange(RingExchangeOp op) {
  SmallVector<Transfer> transfers;
  for (auto [input, result, shift] :
       llvm::zip_equal(op.getInputs(), op.getResults(), op.getShifts()))
    for (auto [part, storage] : llvm::enumerate(getStorage(input.getType())))
      transfers.push_back({memory.getBuffer(input, part), memory.getBuffer(result, part),
                           storage.bytes, wrapShift(shift, op.getRanks())});
  emit(op, plan::Pattern::Exchange, transfers);
}

LogicalResult CollectiveLowering::lowerChunk(ChunkOp op) {
  RankGroupAttr ranks = op.getRanks();
  auto quantized = dyn_cast<QuantizedType>(op.getType());
  if (quantized && quantized.getSwizzled() && getMaxRows(quantized) % kSwizzleLines != 0)
    return op.emitOpError("cuts swizzled scales inside a tile of ")
           << kSwizzleLines << " rows; swizzle each chunk instead";

  Copies copies;
  for (auto [part, layout] :
       llvm::enumerate(getChunkLayouts(op.getInput().getType(), ranks.getSize()))) {
    if (layout.isShared()) {
      share(op.getInput(), op, part, copies);
      continue;
    }
    Value whole = memory.getBuffer(op.getInput(), part);
    auto getPiece = [&](int64_t bytes) -> Value {
      return plan::PieceOp::create(builder, op.getLoc(), whole, ranks,
                                   wrapShift(op.getShiftAttr().getInt(), ranks), layout.step,
                                   bytes);
    };
    bool hasPadding =
        (ranks.getSize() - 1) * layout.step + layout.ownBytes <= plan::getMemoryBytes(whole);
    if (canStayInWhole(layout) && hasPadding && memory.canAlias(op, part, op.getInput()))
      memory.alias(op, part, getPiece(layout.ownBytes));
    else
      copies.lines.push_back({.from = {getPiece(layout.getReach()), 0, layout.wholePitch},
                              .to = {memory.getBuffer(op, part), 0, layout.ownPitch},
                              .lines = layout.lines,
                              .length = layout.length});
  }
  emit(op, copies);
  return memory.recordAccesses(op);
}

void CollectiveLowering::lowerAssemble(AssembleOp op) {
  if (op->hasAttr(kWrittenInPlaceAttr))
    return;
  RankGroupAttr ranks = op.getRanks();
  Copies copies;
  for (auto [part, layout] : llvm::enumerate(getChunkLayouts(op.getType(), ranks.getSize()))) {
    if (layout.isShared()) {
      share(op.getInputs().front(), op, part, copies);
      continue;
    }
    Value whole = memory.getBuffer(op, part);
    if (layout.padsWhole)
      copies.cleared.push_back(whole);
    for (auto [shift, input] : llvm::enumerate(op.getInputs())) {
      Value source = memory.getBuffer(input, part);
      if (auto piece = source.getDefiningOp<plan::PieceOp>();
          piece && piece.getBuffer() == whole && piece.getShift() == shift)
        continue;
      Value target = plan::PieceOp::create(builder, op.getLoc(), whole, ranks, shift, layout.step,
                                           layout.getReach());
      copies.lines.push_back({.from = {source, 0, layout.ownPitch},
                              .to = {target, 0, layout.wholePitch},
                              .lines = layout.lines,
                              .length = layout.length});
    }
  }
  emit(op, copies);
}

void CollectiveLowering::share(Value input, Value result, unsigned part, Copies &copies) {
  Value source = memory.getBuffer(input, part);
  if (memory.canAlias(result, part, input))
    memory.alias(result, part, source);
  else
    copies.lines.push_back(
        {.from = {source}, .to = {memory.getBuffer(result, part)}, .length = sizeof(float)});
}

Value CollectiveLowering::stage(Value like, int64_t bytes) {
  return memory.allocateScratch(like.getLoc(),
                                cast<kernel::BufferType>(like.getType()).getElementType(), bytes);
}

void CollectiveLowering::emit(Operation *op, plan::Pattern pattern, ArrayRef<Transfer> transfers) {
  auto list = [&](auto field) {
    return llvm::map_to_vector(transfers, [&](const Transfer &one) { return one.*field; });
  };
  SmallVector<Value> counts;
  int64_t countsPerRank = 0;
  if (auto counted = dyn_cast<AllToAllVOp>(op)) {
    counts = {memory.getBuffer(counted.getSent(), 0), memory.getBuffer(counted.getReceived(), 0)};
    countsPerRank = getColumns(counted.getSent().getType()) / counted.getRanks().getSize();
  }
  plan::CollectiveOp::create(
      builder, op->getLoc(), makeLabel(op->getName().stripDialect()),
      TypeAttr::get(builder.getFunctionType(op->getOperandTypes(), op->getResultTypes())), pattern,
      getRanks(op), list(&Transfer::source), list(&Transfer::target), list(&Transfer::bytes),
      pattern == plan::Pattern::Exchange ? builder.getDenseI64ArrayAttr(list(&Transfer::shift))
                                         : nullptr,
      isStarted(op), counts, countsPerRank,
      counts.empty() ? nullptr : builder.getDenseI64ArrayAttr(list(&Transfer::rowBytes)));
}

void CollectiveLowering::emit(Operation *op, const Copies &copies) {
  for (Value buffer : copies.cleared)
    plan::ZeroOp::create(builder, op->getLoc(), makeLabel("zero"), buffer);
  SmallVector<LineCopy> lines =
      llvm::filter_to_vector(copies.lines, [](const LineCopy &copy) { return copy.length > 0; });
  if (!lines.empty())
    createCopyLaunch(builder, symbols, op->getLoc(),
                     makeLabel(op->getName().stripDialect() + ".copy"), lines, dims);
}
