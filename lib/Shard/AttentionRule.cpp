// Attention needs whole sequences. Ranks share out its batch or its heads. Where they hold parts
// of each sequence, they exchange those for heads first, or else send each other their keys.

#include "Sharder.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::shard;

enum Axis : uint8_t { kBatch, kSequence, kHeads };

namespace {
/// Moves a [batch, length, heads * size] tensor between a split of its batch or its sequence into
/// equal parts, and a split of its heads.
class UlyssesAllToAll {
public:
  UlyssesAllToAll(Sharder &sharder, ArrayRef<Dim> whole, const Layout &tokens)
      : sharder(sharder), ranks(sharder.getSize()),
        pieces(getMaxElements(whole.take_front(tokens.axis)) * std::ssize(tokens.parts)),
        rows{whole[kBatch].bound * whole[kSequence].bound / ranks},
        columns{whole[kHeads].bound / ranks}, ofTokens(tokens.getLocalShape(whole, ranks)),
        ofHeads{whole[kBatch], whole[kSequence], columns} {}

  Value toHeads(Value value) {
    Value chunks = swapLeading(sharder.reshape(value, {rows, Dim{ranks}, columns}));
    return sharder.swapRows(exchange(chunks), ranks, pieces, ofHeads);
  }

  Value toTokens(Value value) {
    Value chunks = sharder.swapRows(value, pieces, ranks, {Dim{ranks}, rows, columns});
    return sharder.reshape(swapLeading(exchange(chunks)), ofTokens);
  }

private:
  Value swapLeading(Value value) {
    Shape shape = getShape(value.getType());
    std::swap(shape[0], shape[1]);
    return TransposeOp::create(sharder.getBuilder(),
                               getTensorType(shape, getElementType(value.getType())), value,
                               ArrayRef<int64_t>{1, 0, 2});
  }

  Value exchange(Value chunks) {
    return AllToAllOp::create(sharder.getBuilder(), chunks.getType(), chunks, sharder.getRanks());
  }

  Sharder &sharder;
  int64_t ranks, pieces;
  Dim rows, columns;
  Shape ofTokens, ofHeads;
};
} // namespace

static LogicalResult splitHeads(AttentionOp op, Sharder &sharder) {
  AttentionConfigAttr old = op.getConfig();
  int64_t ranks = sharder.getSize();
  for (auto [name, heads] :
       {std::pair("query", old.getHeads()), std::pair("key", old.getKvHeads())})
    if (heads % ranks != 0)
      return sharder.emitError(op)
             << "dimension 2 of its " << name << " has " << heads
             << " heads; use a number of ranks that divides it, not " << ranks;
  op.setConfigAttr(
      AttentionConfigAttr::get(op.getContext(), old.getHeads() / ranks, old.getKvHeads() / ranks,
                               old.getCausal(), old.getBottomRight(), old.getWindowLeft(),
                               old.getWindowRight(), old.getScale(), old.getDropout()));
  return sharder.define(op.getLogSumExp(), Layout::split(1, old.getHeads()));
}

/// The layout of the query, for a tensor that may have another length or other heads.
static Layout fit(const Layout &layout, ArrayRef<Dim> shape) {
  if (!layout.isSplit() || layout.axis == kBatch)
    return layout;
  int64_t runs = layout.axis == kSequence ? std::ssize(layout.parts) : 1;
  return Layout::split(layout.axis, repeatParts(shape[layout.axis].bound / runs, runs));
}

/// What keeps `op` from becoming a te.ring_attention, if anything.
static StringRef findRingObstacle(AttentionOp op, const Layout &layout, const Sharder &sharder) {
  AttentionConfigAttr config = op.getConfig();
  bool isCausal = config.getRightReach() == 0;
  Shape queries = sharder.getWholeShape(op.getQuery());
  if (!op.getBodies().empty() || op.getQuantized())
    return "it is quantized, or has a region `scores` or `mask`; use the cp-comm-type a2a";
  if (config.getRightReach() > 0 || (config.getWindowLeft() >= 0 && !isCausal))
    return "it has a window that is not causal; use the cp-comm-type a2a";
  if (config.getWindowLeft() >= 0 && sharder.getStrategy().exchange == ContextExchange::Ring)
    return "it has a window; use the cp-comm-type all_gather or a2a";
  if (isCausal &&
      (queries[kSequence] != sharder.getWholeShape(op.getKey())[kSequence] ||
       op.getQueryLengths() != op.getKeyLengths() || op.getQueryOffsets() != op.getKeyOffsets()))
    return "it is causal, and its keys lie otherwise than its queries; use the cp-comm-type a2a";
  if (op.getQueryOffsets() && queries[kBatch].bound > 1)
    return "its packed sequences run across a batch; use a batch of one, or the cp-comm-type a2a";
  if (layout.parts.size() != 2)
    return "its sequence is joined from several; use the cp-comm-type a2a";
  return "";
}

static LogicalResult prepareRing(AttentionOp op, const Layout &layout, Sharder &sharder) {
  if (StringRef obstacle = findRingObstacle(op, layout, sharder); !obstacle.empty())
    return sharder.emitError(op) << obstacle;
  for (OpOperand &operand : op->getOpOperands())
    if (failed(sharder.require(operand, operand.getOperandNumber() < 3
                                            ? fit(layout, sharder.getWholeShape(operand.get()))
                                            : Layout())))
      return failure();
  sharder.rings.push_back(op);
  return success(succeeded(sharder.define(op.getOutput(), layout)) &&
                 succeeded(sharder.define(op.getLogSumExp(), layout.withAxis(2))));
}

void shard::formRingAttention(AttentionOp op, const Strategy &strategy) {
  OpBuilder builder(op);
  op->replaceAllUsesWith(RingAttentionOp::create(
      builder, op.getLoc(), op.getOutput().getType(), op.getLogSumExp().getType(), op.getQuery(),
      op.getKey(), op.getValue(), op.getQueryLengths(), op.getKeyLengths(), op.getSeed(),
      op.getQueryOffsets(), op.getKeyOffsets(), op.getConfig(), strategy.ranks,
      /*gathers=*/strategy.exchange == ContextExchange::Gather,
      /*cuts_batch=*/bool(op.getQueryOffsets())));
  op.erase();
}

LogicalResult shard::applyRule(AttentionOp op, Sharder &sharder) {
  bool choosesHeads = sharder.getStrategy().features && sharder.isFree(op.getQuery());
  FailureOr<Layout> layout =
      choosesHeads ? Layout::split(kHeads, {}) : sharder.settle(op.getQuery());
  if (failed(layout))
    return failure();
  // A packed sequence may run on into the next rank's part of the batch.
  bool ofBatch = layout->isSplit() && layout->axis == kBatch && !op.getQueryOffsets();
  bool exchanges = layout->isSplit() && layout->axis != kHeads && !ofBatch;
  if (exchanges && sharder.mirrors())
    return prepareRing(op, *layout, sharder);
  if (failed(layout->isWhole() || ofBatch ? sharder.define(op.getLogSumExp(), *layout)
                                          : splitHeads(op, sharder)))
    return failure();

  for (OpOperand &operand : op->getOpOperands().take_front(3)) {
    Shape whole = sharder.getWholeShape(operand.get());
    if (failed(sharder.require(operand, fit(*layout, whole))))
      return failure();
    if (exchanges)
      operand.set(UlyssesAllToAll(sharder, whole, *layout).toHeads(operand.get()));
  }
  for (OpOperand &operand : op->getOpOperands().drop_front(3).drop_back(op.getCaptures().size()))
    if (failed(operand.get() == op.getSeed()
                   ? sharder.shareSeed(operand, *layout)
                   : sharder.require(operand, ofBatch ? *layout : Layout())))
      return failure();
  // A capture has the batch and the heads where log_sum_exp has them.
  Layout statistics = *sharder.findLayout(op.getLogSumExp());
  for (OpOperand &capture : op.getCapturesMutable()) {
    bool varies =
        statistics.isSplit() && sharder.getWholeShape(capture.get())[statistics.axis] != Dim{1};
    if (failed(varies ? sharder.require(capture, statistics) : sharder.share(capture, statistics)))
      return failure();
  }

  Value output = op.getOutput();
  Shape whole = getShape(output.getType());
  if (!exchanges)
    return sharder.define(output, fit(*layout, whole));
  if (failed(sharder.define(output, Layout::split(kHeads, whole[kHeads].bound))))
    return failure();
  return sharder.defineAfter(output, *layout, [&](Value heads) {
    return UlyssesAllToAll(sharder, whole, *layout).toTokens(heads);
  });
}
