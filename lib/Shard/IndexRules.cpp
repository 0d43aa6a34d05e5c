// The primitives that make or take indices: a rank has to know where its part lies in the whole.

#include "Sharder.h"
#include "dialects/te/Ranks.h"
#include "dialects/te/Scalar.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::shard;

LogicalResult shard::defineIota(IotaOp op, const Layout &layout, Sharder &sharder) {
  if (failed(sharder.define(op, layout)))
    return failure();
  if (!layout.isSplit() || layout.axis != int64_t(op.getAxis()))
    return success();
  int64_t ranks = sharder.getSize();
  auto locate = [&](Scalar local, Scalar rank) {
    auto number = [&](int64_t value) { return getIntegerBeside(local, int32_t(value)); };
    // Before an element lie the other ranks' shares of the earlier parts, and some of its own.
    Scalar skipped;
    int64_t begin = 0;
    for (auto [index, part] : llvm::enumerate(layout.parts)) {
      Scalar range = sharder.mirrors() && index % 2 == 1
                         ? apply(ScalarKind::SubI, {number(ranks - 1), rank})
                         : rank;
      Scalar here = apply(ScalarKind::AddI, {apply(ScalarKind::MulI, {range, number(part / ranks)}),
                                             number(begin * (ranks - 1))});
      skipped = skipped ? select(isGreater(number(begin), local), skipped, here) : here;
      begin += part / ranks;
    }
    return apply(ScalarKind::AddI, {local, skipped});
  };
  return sharder.defineAfter(op, layout, [&](Value local) {
    return map(sharder.getBuilder(), local.getType(), locate, local,
               createRank(sharder.getBuilder(), sharder.getRanks()))[0];
  });
}

LogicalResult shard::defineConstant(ConstantOp op, const Layout &layout, Sharder &sharder) {
  auto list = dyn_cast<DenseF32ArrayAttr>(op.getValue());
  if (!list || !layout.isSplit())
    return sharder.define(op, layout);
  for (int64_t part : layout.parts)
    if (failed(sharder.checkDivides(op, layout.axis, part)))
      return failure();
  // Every rank holds the list, in an order that makes its share one chunk.
  int64_t ranks = sharder.getSize();
  SmallVector<float> byRank;
  for (int64_t rank : llvm::seq(ranks)) {
    ArrayRef<float> rest = list;
    for (auto [index, part] : llvm::enumerate(layout.parts)) {
      int64_t range = sharder.mirrors() && index % 2 == 1 ? ranks - 1 - rank : rank;
      llvm::append_range(byRank, rest.slice(range * part / ranks, part / ranks));
      rest = rest.drop_front(part);
    }
  }
  ImplicitLocOpBuilder &builder = sharder.getBuilder();
  op.setValueAttr(builder.getDenseF32ArrayAttr(byRank));
  return sharder.defineAfter(op, layout, [&](Value all) {
    return ChunkOp::create(builder, getChunkType(all.getType(), ranks), all, sharder.getRanks());
  });
}

/// Whether the program makes `indices` for each token of an input, as it does positions.
static bool areGeneratedForTokens(Value indices, const Sharder &sharder) {
  Shape shape = sharder.getWholeShape(indices);
  return sharder.isGenerated(indices) &&
         llvm::any_of(indices.getParentBlock()->getArguments(), [&](BlockArgument argument) {
           Shape input = sharder.getWholeShape(argument);
           return getEntryValue(argument).role == Role::Input &&
                  ArrayRef(input).take_front(shape.size()) == ArrayRef(shape);
         });
}

/// Indices that can be split lie as an input with the shape of the rows that they gather would.
static FailureOr<Layout> settleIndices(GatherRowsOp op, Sharder &sharder) {
  Value indices = op.getIndices();
  Shape shape = sharder.getWholeShape(indices);
  if (!sharder.getStrategy().tokens || shape.empty() ||
      !(sharder.isFree(indices) || areGeneratedForTokens(indices, sharder)))
    return sharder.settle(indices);
  int64_t axis = sharder.getTokenAxis(op);
  return sharder.splitTokens(axis, shape[axis].bound);
}

LogicalResult shard::applyRule(GatherRowsOp op, Sharder &sharder) {
  Value table = op.getTable();
  if (splitsVocabulary(table, sharder)) {
    FailureOr<Layout> rows = settleIndices(op, sharder);
    return failed(rows) ? failure() : lookUpInOwnRows(op, *rows, sharder);
  }
  FailureOr<Layout> ofTable = sharder.isFree(table) ? Layout() : sharder.settle(table);
  if (failed(ofTable))
    return failure();
  if (ofTable->cutsColumnsOf(sharder.getWholeShape(table)))
    return success(succeeded(sharder.require(op.getTableMutable(), ofTable->inOrder())) &&
                   succeeded(sharder.require(op.getIndicesMutable(), Layout())) &&
                   succeeded(sharder.define(op, ofTable->withAxis(op.getType().getRank() - 1))));

  FailureOr<Layout> rows = settleIndices(op, sharder);
  if (failed(rows))
    return failure();
  if (!rows->isWhole() && (!rows->isSplit() || rows->sorted))
    return sharder.refuse(op, op.getIndices());
  return success(succeeded(sharder.require(op.getIndicesMutable(), *rows)) &&
                 succeeded(sharder.share(op.getTableMutable(), *rows)) &&
                 succeeded(sharder.define(op, *rows)));
}

LogicalResult shard::applyRule(ScatterAddRowsOp op, Sharder &sharder) {
  FailureOr<Layout> layout = sharder.settle(op.getUpdates());
  if (failed(layout))
    return failure();
  if (layout->isWhole())
    return replicate(op, sharder);
  if (!layout->isSplit() || layout->sorted)
    return sharder.refuse(op, op.getUpdates());
  bool cutsColumns = layout->cutsColumnsOf(sharder.getWholeShape(op.getUpdates()));
  if (failed(sharder.require(op.getUpdatesMutable(), layout->inOrder())) ||
      failed(sharder.require(op.getIndicesMutable(), cutsColumns ? Layout() : *layout)))
    return failure();
  return cutsColumns ? sharder.define(op, layout->withAxis(1))
                     : sharder.reduceOverRanks(op, Reduction::Sum);
}
