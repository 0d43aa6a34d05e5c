#include "dialects/te/Decompose/RingAttention.h"

#include "dialects/te/EntryPoints.h"
#include "dialects/te/Ranks.h"
#include "dialects/te/Scalar.h"

using namespace mlir;
using namespace mlir::te;

constexpr StringLiteral kLabel = "ring_merge";

static Type widen(Type type) { return withElementType(type, Float32Type::get(type.getContext())); }

/// Between [batch, heads, length] and [batch, length, heads].
static Value swapHeadsAndTokens(ImplicitLocOpBuilder &builder, Value statistics) {
  Shape shape = getShape(statistics.getType());
  std::swap(shape[1], shape[2]);
  return TransposeOp::create(builder, getTensorType(shape, builder.getF32Type()), statistics,
                             ArrayRef<int64_t>{0, 2, 1});
}

namespace {
/// Attention to some of the keys. `logSumExp` is [batch, length, heads], and holds only where
/// `sees` is null or not 0.
struct Partial {
  Value output, logSumExp, sees;
};
} // namespace

/// Attention to the keys of both. Only the last merge rounds its output, to `type`.
static Partial merge(ImplicitLocOpBuilder &builder, Partial first, Partial second, Type type,
                     bool isLast) {
  // The log-sum-exp of no keys is finite here, so that the difference of two is no NaN.
  constexpr float kNone = std::numeric_limits<float>::lowest();
  auto weigh = [&](Scalar a, Scalar aSees, Scalar b, Scalar bSees) {
    a = aSees ? select(isEqual(aSees, 0.0f), kNone, a) : a;
    b = bSees ? select(isEqual(bSees, 0.0f), kNone, b) : b;
    Scalar largest = apply(ScalarKind::Maximum, {a, b});
    Scalar ofFirst = apply(ScalarKind::Exp, {a - largest});
    Scalar ofSecond = apply(ScalarKind::Exp, {b - largest});
    Scalar sum = ofFirst + ofSecond;
    Scalar both = largest + apply(ScalarKind::Log, {sum});
    // As in te.attention, a query that sees no key ends with 0.
    both = isLast ? select(isEqual(largest, kNone), 0.0f, both) : both;
    return Scalars{both, ofFirst / sum, ofSecond / sum};
  };
  SmallVector<Type> perHead(3, first.logSumExp.getType());
  ValueRange weights =
      map(builder, perHead, weigh, first.logSumExp, first.sees, second.logSumExp, second.sees);
  auto mix = [](Scalar a, Scalar ofA, Scalar b, Scalar ofB) { return fma(a, ofA, b * ofB); };
  Value output = map(builder, isLast ? type : widen(type), mix, first.output, weights[1],
                     second.output, weights[2])[0];
  for (Value result : {weights[0], output})
    result.getDefiningOp()->setAttr(kLabelAttr, builder.getStringAttr(kLabel));
  return {output, weights[0]};
}

/// Adds a term to a sum that is null at first, and FP32 until its last term.
static void addTerm(ImplicitLocOpBuilder &builder, Value &sum, Value term, bool isLast) {
  if (!sum) {
    sum = term;
    return;
  }
  sum = AddOp::create(builder, isLast ? term.getType() : widen(term.getType()), sum, term);
  sum.getDefiningOp()->setAttr(kLabelAttr, builder.getStringAttr(kLabel));
}

RingSteps::Step RingSteps::planStep(ImplicitLocOpBuilder &builder, int64_t index) {
  AttentionConfigAttr whole = op.getConfig();
  bool isCausal = whole.getRightReach() == 0;
  // The runs of another rank lie wholly before or after each of this one's.
  bool masks = isCausal && (index == 0 || op.getGathers());
  Step step{AttentionConfigAttr::get(op.getContext(), whole.getHeads(), whole.getKvHeads(), masks,
                                     /*bottom_right=*/masks && op.getGathers(),
                                     whole.getWindowLeft(), /*window_right=*/-1, whole.getScale(),
                                     whole.getDropout())};
  bool takesAllRows = !isCausal || (index == 0 && !op.getGathers());
  if (takesAllRows && !op.getQueryLengths() && !op.getQueryOffsets())
    return step;

  Shape rows = getRowShape(op.getQuery().getType());
  int64_t sequences =
      op.getQueryOffsets() ? getColumns(op.getQueryOffsets().getType()) : rows.front().bound;
  Type list = getTensorType(Dim{2 * sequences}, builder.getI32Type());
  rows.push_back({1});
  auto plan = PlanRingStepOp::create(
      builder, list, list, list, list, getTensorType(rows, builder.getF32Type()),
      createRank(builder, op.getRanks()), op.getQueryLengths(), op.getKeyLengths(),
      op.getQueryOffsets(), op.getKeyOffsets(), op.getRanks().getSize(), index,
      getShape(op.getKey().getType())[1].bound, isCausal, op.getGathers(), op.getCutsBatch());
  return {step.config,         plan.getQueryCounts(), plan.getKeyCounts(),
          plan.getQueryEnds(), plan.getKeyEnds(),     plan.getSees()};
}

void RingSteps::planSteps(ImplicitLocOpBuilder &builder) {
  int64_t ranks = op.getRanks().getSize(), count = ranks;
  if (op.getGathers()) {
    count = op.getConfig().getRightReach() == 0 ? 2 : 1;
    Shape own = getRowShape(op.getKey().getType());
    Type i32 = builder.getI32Type();
    order = OrderRunsOp::create(builder, getTensorType({own[0], Dim{ranks * own[1].bound}}, i32),
                                getWholeType(getTensorType(own, i32), ranks),
                                op.getCutsBatch() ? Value() : op.getKeyOffsets());
  }
  Value seed;
  if (op.getConfig().getDropoutRate() > 0)
    seed = createOwnSeed(builder, op.getSeed(), op.getRanks());
  for (int64_t index : llvm::seq(count)) {
    // Each step numbers its keys from 0, so one seed would drop the same places in all.
    if (seed && index > 0)
      seed = SplitSeedOp::create(builder, seed.getType(), seed);
    steps.emplace_back(planStep(builder, index)).seed = seed;
  }
}

static Value selectRows(ImplicitLocOpBuilder &builder, Value rows, Value sources, Value places) {
  Shape shape = getShape(sources.getType());
  shape.push_back({getColumns(rows.getType())});
  return SelectRowsOp::create(builder, getTensorType(shape, getElementType(rows.getType())), rows,
                              sources, places);
}

RingSteps::Block RingSteps::gather(ImplicitLocOpBuilder &builder) {
  Block block = {op.getKey(), op.getValue()};
  for (Value &rows : block) {
    rows = AllGatherOp::create(builder, getWholeType(rows.getType(), op.getRanks().getSize()), rows,
                               op.getRanks());
    rows = selectRows(builder, rows, order.getSources(), order.getPlaces());
  }
  return block;
}

RingSteps::Block RingSteps::exchange(ImplicitLocOpBuilder &builder, Block block, int64_t shift) {
  auto moved = RingExchangeOp::create(builder, TypeRange(ValueRange(block)), block,
                                      ArrayRef<int64_t>{shift, shift}, op.getRanks());
  return {moved.getResult(0), moved.getResult(1)};
}

void RingSteps::forEachBlock(ImplicitLocOpBuilder &builder, bool isRepeated,
                             function_ref<void(int64_t, Block)> attend) {
  // Without the mark, backward would share the blocks of forward, which would all be saved.
  auto mark = [&](Block block) {
    if (isRepeated)
      for (Value rows : block)
        rows.getDefiningOp()->setAttr(kRepeatedAttr, builder.getUnitAttr());
    return block;
  };
  Block block = order ? mark(gather(builder)) : Block{op.getKey(), op.getValue()};
  for (int64_t index : llvm::seq(std::ssize(steps))) {
    // The next block sets out before this one's attention, which it can then run beside.
    bool moves = !order && index + 1 < std::ssize(steps);
    Block next = moves ? mark(exchange(builder, block, /*shift=*/1)) : block;
    attend(index, std::exchange(block, next));
  }
}

RingSteps::RingSteps(RingAttentionOp op, OpBuilder &outer) : op(op) {
  ImplicitLocOpBuilder builder(op.getLoc(), outer);
  builder.setInsertionPoint(op);
  planSteps(builder);
  Type type = op.getOutput().getType();
  Partial sum;
  forEachBlock(builder, /*isRepeated=*/false, [&](int64_t index, Block block) {
    const Step &step = steps[index];
    auto attention = AttentionOp::create(
        builder, type, op.getLogSumExp().getType(), op.getQuery(), block[0], block[1],
        step.queryLengths, step.keyLengths, step.seed, step.queryOffsets, step.keyOffsets,
        step.config, /*captures=*/ValueRange(), /*quantized=*/false, /*bodiesCount=*/0);
    Partial term{attention.getOutput(), swapHeadsAndTokens(builder, attention.getLogSumExp()),
                 step.sees};
    sum = index == 0 ? term : merge(builder, sum, term, type, index + 1 == std::ssize(steps));
  });
  output = sum.output;
  logSumExp = swapHeadsAndTokens(builder, sum.logSumExp);
}

std::array<Value, 3> RingSteps::differentiate(ImplicitLocOpBuilder &backward, Value grad,
                                              Value logSumExpGrad) {
  std::array<Value, 3> sums;
  forEachBlock(backward, /*isRepeated=*/true, [&](int64_t index, Block block) {
    const Step &step = steps[index];
    // With the output and the log-sum-exp of all keys, these are the block's terms of the gradient.
    auto terms = AttentionGradOp::create(
        backward, op.getQuery().getType(), block[0].getType(), block[1].getType(), TypeRange(),
        grad, output, logSumExp, op.getQuery(), block[0], block[1], step.queryLengths,
        step.keyLengths, step.seed, step.queryOffsets, step.keyOffsets, step.config,
        /*captures=*/ValueRange(), /*quantized=*/UnitAttr(), logSumExpGrad,
        /*trained=*/DenseI64ArrayAttr(), /*bodiesCount=*/0);
    Block ofBlock = {terms.getKeyGrad(), terms.getValueGrad()};
    // Terms go straight home, so that they are rounded once and summed in FP32.
    if (!order && index > 0)
      ofBlock = exchange(backward, ofBlock, /*shift=*/-index);
    std::array<Value, 3> own = {terms.getQueryGrad(), ofBlock[0], ofBlock[1]};
    for (auto [sum, term] : llvm::zip_equal(sums, own))
      addTerm(backward, sum, term, index + 1 == std::ssize(steps));
  });
  if (order)
    for (Value &sum : llvm::drop_begin(sums)) {
      sum = selectRows(backward, sum, order.getPlaces(), order.getSources());
      sum = ReduceScatterOp::create(backward, getChunkType(sum.getType(), op.getRanks().getSize()),
                                    sum, op.getRanks());
    }
  return sums;
}

SmallVector<Value> RingAttentionOp::decompose(ImplicitLocOpBuilder &builder) {
  return RingSteps(*this, builder).getResults();
}

std::string RingAttentionOp::getCompositeLabel() { return ""; }
