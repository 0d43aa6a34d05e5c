// The ranks of tensor parallelism share out the rows of an embedding, and those of the output layer
// that te.linear_cross_entropy holds. Each looks up, or scores, all tokens in its own rows.

#include "Lookahead.h"
#include "dialects/te/Ranks.h"
#include "dialects/te/Scalar.h"
#include "te/Support/Remarks.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::shard;

static bool isArgument(Value value, Role role) {
  auto argument = dyn_cast<BlockArgument>(value);
  return argument && getEntryValue(argument).role == role;
}

static Layout getSplitRows(Value table, const Sharder &sharder) {
  return Layout::split(0, sharder.getWholeShape(table).front().bound);
}

/// Whether the user of a table can do with a rank's rows of it.
static bool takesSplitRows(OpOperand &use, const Sharder &sharder) {
  if (auto lookup = dyn_cast<GatherRowsOp>(use.getOwner()))
    return isArgument(lookup.getIndices(), Role::Input) &&
           !sharder.getWholeShape(lookup.getIndices()).empty();
  if (auto loss = dyn_cast<LinearCrossEntropyOp>(use.getOwner()))
    return &use == &loss.getWeightMutable();
  auto gemm = dyn_cast<GemmOp>(use.getOwner());
  if (!gemm || &use != &gemm.getRhsMutable() || gemm.getRhsDirection() != Direction::Rowwise)
    return false;
  Lookahead ahead = lookAhead(gemm, sharder);
  return !ahead.obstacle && ahead.parts.size() == 1;
}

bool shard::splitsVocabulary(Value table, const Sharder &sharder) {
  if (!sharder.getStrategy().features || !isArgument(table, Role::Parameter))
    return false;
  if (const Layout *layout = sharder.findLayout(table))
    return *layout == getSplitRows(table, sharder);
  if (!llvm::all_of(table.getUses(), [&](OpOperand &use) { return takesSplitRows(use, sharder); }))
    return false;
  int64_t rows = getMaxRows(table.getType());
  if (rows % sharder.getSize() != 0)
    emitRemark(table.getLoc(), RemarkKind::Sharding)
        << "each rank of \"" << sharder.getRanks().getName() << "\" holds all of "
        << describeValue(table) << ": " << sharder.getSize() << " ranks cannot share its " << rows
        << " rows";
  return rows % sharder.getSize() == 0;
}

static Value gather(Value part, Sharder &sharder) {
  return AllGatherOp::create(sharder.getBuilder(), getWholeType(part.getType(), sharder.getSize()),
                             part, sharder.getRanks());
}

/// The layout of all rows as a gather of the `split` leaves them.
static Layout getGathered(const Layout &split) {
  Layout gathered;
  if (split.isSplit() && split.axis > 0)
    gathered.gatheredAxis = split.axis;
  return gathered;
}

/// Whether one gather joins the rows.
static bool isOneRun(const Layout &rows) {
  return rows.isSplit() && rows.parts.size() == 1 && !rows.sorted;
}

static Value asPerRow(Value indices, Sharder &sharder) {
  Shape shape = getShape(indices.getType());
  shape.push_back({1});
  return sharder.reshape(indices, shape);
}

LogicalResult shard::lookUpInOwnRows(GatherRowsOp op, const Layout &rows, Sharder &sharder) {
  if (!rows.isWhole() && !isOneRun(rows))
    return sharder.refuse(op, op.getIndices());
  if (failed(sharder.require(op.getTableMutable(), getSplitRows(op.getTable(), sharder))) ||
      failed(sharder.require(op.getIndicesMutable(), rows)))
    return failure();
  ImplicitLocOpBuilder &builder = sharder.getBuilder();
  Value tokens = rows.isSplit() ? gather(op.getIndices(), sharder) : op.getIndices();
  auto share = int32_t(getMaxRows(op.getTable().getType())), ranks = int32_t(sharder.getSize());

  // Another rank's token reads the row that it has there, so that no one row takes the zeros of all
  // their gradients. A bad token stays bad.
  auto locate = [&](Scalar token) {
    Scalar row = token;
    for (auto shares = int32_t(llvm::bit_floor(uint32_t(ranks))); shares > 0; shares /= 2) {
      Scalar rows = getIntegerBeside(token, shares * share);
      row = select(isGreater(rows, row), row, apply(ScalarKind::SubI, {row, rows}));
    }
    return select(isGreater(getIntegerBeside(token, ranks * share), token), row, token);
  };
  op.getIndicesMutable().assign(map(builder, tokens.getType(), locate, tokens)[0]);
  if (failed(sharder.define(op, getGathered(rows))))
    return failure();

  auto keepOwn = [&](Scalar element, Scalar token, Scalar rank) {
    Scalar count = getIntegerBeside(token, share);
    Scalar row = apply(ScalarKind::SubI, {token, apply(ScalarKind::MulI, {rank, count})});
    Scalar isPastFirst = isGreater(row, getIntegerBeside(token, -1));
    return select(apply(ScalarKind::And, {isPastFirst, isGreater(count, row)}), element, 0.0f);
  };
  return sharder.defineAfter(op, rows, [&](Value found) -> Value {
    Type type = found.getType();
    Value term = map(builder, type, keepOwn, found, asPerRow(tokens, sharder),
                     createRank(builder, sharder.getRanks()))[0];
    if (rows.isSplit())
      return ReduceScatterOp::create(builder, getChunkType(type, ranks), term, sharder.getRanks());
    return AllReduceOp::create(builder, type, Reduction::Sum, term, sharder.getRanks());
  });
}

static LogicalResult scoreOwnVocabulary(LinearCrossEntropyOp op, const Layout &rows,
                                        Sharder &sharder) {
  Layout vocabulary = getSplitRows(op.getWeight(), sharder);
  const Layout *known = sharder.findLayout(op.getLabels());
  Layout ofLabels = known && known->isWhole() ? Layout() : rows;
  if (failed(sharder.require(op.getWeightMutable(), vocabulary)) ||
      failed(sharder.require(op.getLabelsMutable(), ofLabels)) ||
      failed(rows.isWhole() ? sharder.share(op.getInputMutable(), vocabulary)
                            : sharder.require(op.getInputMutable(), rows)))
    return failure();
  op.setRanksAttr(sharder.getRanks());
  if (ofLabels.isSplit())
    op.getLabelsMutable().assign(gather(op.getLabels(), sharder));
  if (rows.isSplit()) {
    // The rows may be in any order, if it is that of the labels.
    Shape whole = sharder.getWholeShape(op.getInput());
    Value input = gather(op.getInput(), sharder);
    op.getInputMutable().assign(
        ofLabels.isSplit() ? input : sharder.reorder(input, whole, getGathered(rows), Layout()));
  }
  return sharder.define(op, Layout());
}

/// Each rank sums the losses of its own rows.
static LogicalResult scoreOwnRows(LinearCrossEntropyOp op, const Layout &rows, Sharder &sharder) {
  if (failed(sharder.require(op.getInputMutable(), rows)) ||
      failed(sharder.require(op.getLabelsMutable(), rows)) ||
      failed(sharder.share(op.getWeightMutable(), rows)))
    return failure();
  bool takesMean = !op.getSum();
  op.setSum(true);
  ImplicitLocOpBuilder &builder = sharder.getBuilder();
  Type scalar = op.getType();
  auto sumOverRanks = [&](Value term) -> Value {
    return AllReduceOp::create(builder, scalar, Reduction::Sum, term, sharder.getRanks());
  };
  return sharder.defineAfter(op, Layout(), [&](Value own) {
    Value total = sumOverRanks(own);
    if (!takesMean)
      return total;
    auto mark = [&](Scalar label) {
      Scalar ignored = getIntegerBeside(label, int32_t(op.getIgnoreIndex()));
      return select(isEqual(label, ignored), 0.0f, 1.0f);
    };
    Value labels = asPerRow(op.getLabels(), sharder);
    Value marks =
        map(builder, withElementType(labels.getType(), builder.getF32Type()), mark, labels)[0];
    Value count = sumOverRanks(ReduceOp::create(builder, scalar, Reduction::Sum, marks,
                                                ReductionScope::Scalar, /*width=*/nullptr));
    auto divide = [](Scalar sum, Scalar n) { return sum / apply(ScalarKind::Maximum, {n, 1.0f}); };
    return map(builder, scalar, divide, total, count)[0];
  });
}

LogicalResult shard::applyRule(LinearCrossEntropyOp op, Sharder &sharder) {
  FailureOr<Layout> input = sharder.settle(op.getInput());
  if (failed(input))
    return failure();
  Layout rows = input->inOrder();
  if (!rows.isWhole() &&
      (!rows.isSplit() || rows.sorted || rows.cutsColumnsOf(sharder.getWholeShape(op.getInput()))))
    return sharder.refuse(op, op.getInput());
  if ((rows.isWhole() || isOneRun(rows)) && splitsVocabulary(op.getWeight(), sharder))
    return scoreOwnVocabulary(op, rows, sharder);
  return rows.isWhole() ? replicate(op, sharder) : scoreOwnRows(op, rows, sharder);
}
