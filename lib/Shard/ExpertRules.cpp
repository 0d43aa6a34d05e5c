// Each rank routes and sorts its own tokens. Where the experts are spread too, the sorted rows
// travel to them in buffers of a fixed size, and back. Without a capacity, only the rows in use do.

#include "Sharder.h"

#include "te/Support/Remarks.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::shard;

/// The layout of an operand with a row for each token.
static FailureOr<Layout> settleTokens(OpOperand &operand, Sharder &sharder) {
  FailureOr<Layout> layout = sharder.settle(operand.get());
  if (failed(layout))
    return failure();
  bool isUsable = layout->isSplit() && !layout->cutsColumnsOf(sharder.getWholeShape(operand.get()));
  Layout wanted = isUsable ? layout->inOrder() : Layout();
  if (failed(sharder.require(operand, wanted)))
    return failure();
  return wanted;
}

static Layout getSorted(Layout tokens) {
  tokens.sorted = tokens.isSplit();
  return tokens;
}

LogicalResult shard::applyRule(RouteOp op, Sharder &sharder) {
  FailureOr<Layout> tokens = settleTokens(op.getLogitsMutable(), sharder);
  return success(succeeded(tokens) && succeeded(sharder.define(op.getWeights(), *tokens)) &&
                 succeeded(sharder.define(op.getExperts(), *tokens)));
}

static LogicalResult planDispatch(SortByExpertOp op, double factor, Sharder &sharder) {
  Value sizes = op.getGroupSizes();
  int64_t ranks = sharder.getSize(), experts = getColumns(sizes.getType());
  if (experts % ranks != 0)
    return sharder.emitError(op) << "dimension 0 of its group_sizes has " << experts
                                 << " experts; use a number of ranks that divides it, not "
                                 << ranks;
  auto rows = double(getMaxElements(getShape(op.getRows().getType())));
  auto capacity = int64_t(std::min(rows, std::ceil(factor * rows / double(ranks))));

  ImplicitLocOpBuilder &builder = sharder.getBuilder();
  builder.setInsertionPointAfter(op);
  Type i32 = builder.getI32Type(), buffer = getTensorType({Dim{ranks}, Dim{capacity}}, i32);
  auto sending = PlanSendingOp::create(builder, buffer, op.getRows().getType(), sizes.getType(),
                                       getTensorType(Dim{1}, builder.getI64Type()), sizes);
  Value counts =
      AllToAllOp::create(builder, sizes.getType(), sending.getKept(), sharder.getRanks());
  auto receiving = PlanReceivingOp::create(builder, buffer, buffer,
                                           getTensorType(Dim{experts / ranks}, i32), counts);
  sharder.dispatches[op.getRows()] = {sending, receiving};
  return success();
}

LogicalResult shard::applyRule(SortByExpertOp op, Sharder &sharder) {
  FailureOr<Layout> tokens = settleTokens(op.getExpertsMutable(), sharder);
  if (failed(tokens) || failed(sharder.define(op.getRows(), getSorted(*tokens))) ||
      failed(sharder.define(op.getGroupSizes(),
                            tokens->isWhole() ? Layout() : Layout{.kind = Layout::Kind::Own})))
    return failure();
  std::optional<double> capacity = sharder.getStrategy().expertCapacity;
  return capacity && tokens->isSplit() ? planDispatch(op, *capacity, sharder) : success();
}

static Value selectRows(Value input, Value sources, Value places, Sharder &sharder) {
  Shape shape = getShape(sources.getType());
  shape.push_back({getColumns(input.getType())});
  return SelectRowsOp::create(sharder.getBuilder(),
                              getTensorType(shape, getElementType(input.getType())), input, sources,
                              places);
}

static Value exchange(Value buffer, Value sent, Value received, Sharder &sharder) {
  ImplicitLocOpBuilder &builder = sharder.getBuilder();
  if (sharder.getStrategy().expertCapacity != std::numeric_limits<double>::infinity())
    return AllToAllOp::create(builder, buffer.getType(), buffer, sharder.getRanks());
  return AllToAllVOp::create(builder, buffer.getType(), buffer, sent, received, sharder.getRanks());
}

static Layout getDispatched(Sharder::Dispatch dispatch) {
  return {.kind = Layout::Kind::Dispatched,
          .capacity = getColumns(dispatch.sending.getSources().getType())};
}

/// Matches the rows and weights of a te.permute or te.unpermute, and gives the tokens' layout.
template <class Op>
static FailureOr<Layout> settleChoices(Op op, Sharder &sharder) {
  // Rows from outside the program number those of all ranks.
  if (sharder.isFree(op.getRows()) && failed(sharder.require(op.getRowsMutable(), Layout())))
    return failure();
  FailureOr<Layout> tokens = sharder.settle(op.getRows());
  if (failed(tokens))
    return failure();
  tokens->sorted = false;
  if (failed(sharder.require(op.getRowsMutable(), getSorted(*tokens))))
    return failure();
  for (OpOperand &weights : op.getWeightsMutable())
    if (failed(sharder.require(weights, *tokens)))
      return failure();
  return tokens;
}

LogicalResult shard::applyRule(PermuteOp op, Sharder &sharder) {
  FailureOr<Layout> tokens = settleChoices(op, sharder);
  if (failed(tokens) || failed(sharder.require(op.getInputMutable(), *tokens)) ||
      failed(sharder.define(op, getSorted(*tokens))))
    return failure();
  if (!sharder.dispatches.contains(op.getRows()))
    return success();
  Sharder::Dispatch plan = sharder.dispatches[op.getRows()];
  return sharder.defineAfter(op, getDispatched(plan), [&](Value sorted) {
    Value sent = selectRows(sorted, plan.sending.getSources(), plan.sending.getPlaces(), sharder);
    Value arrived = exchange(sent, plan.sending.getKept(), plan.receiving.getCounts(), sharder);
    return selectRows(arrived, plan.receiving.getSources(), plan.receiving.getPlaces(), sharder);
  });
}

LogicalResult shard::applyRule(UnpermuteOp op, Sharder &sharder) {
  FailureOr<Layout> tokens = settleChoices(op, sharder);
  if (failed(tokens))
    return failure();
  if (!sharder.dispatches.contains(op.getRows()))
    return success(succeeded(sharder.require(op.getInputMutable(), getSorted(*tokens))) &&
                   succeeded(sharder.define(op, *tokens)));
  Sharder::Dispatch plan = sharder.dispatches[op.getRows()];
  if (failed(sharder.require(op.getInputMutable(), getDispatched(plan))))
    return failure();
  Value sent =
      selectRows(op.getInput(), plan.receiving.getPlaces(), plan.receiving.getSources(), sharder);
  Value arrived = exchange(sent, plan.receiving.getCounts(), plan.sending.getKept(), sharder);
  op.getInputMutable().assign(
      selectRows(arrived, plan.sending.getPlaces(), plan.sending.getSources(), sharder));
  return sharder.define(op, *tokens);
}

LogicalResult shard::applyRule(GroupTableOp op, Sharder &sharder) {
  auto sort = op.getGroupSizes().getDefiningOp<SortByExpertOp>();
  if (!sort || op->getNumOperands() > 1 || sharder.settle(op.getGroupSizes())->isWhole())
    return replicate(op, sharder);
  Value rows = sort.getRows();
  Layout layout = *sharder.settle(rows);
  if (sharder.dispatches.contains(rows)) {
    Sharder::Dispatch plan = sharder.dispatches[rows];
    op.getGroupSizesMutable().assign(plan.receiving.getGroupSizes());
    layout = getDispatched(plan);
    rows = plan.receiving.getSources();
  }
  Shape matrix = getShape(rows.getType());
  matrix.push_back({1});
  op.getGroups().setType(
      GroupsType::forRowsOf(getTensorType(matrix, getElementType(rows.getType())),
                            getColumns(op.getGroupSizes().getType())));
  // A table has the layout of the rows that it describes.
  sharder.record(op.getGroups(), layout);
  return success();
}

LogicalResult shard::applyRule(GroupedGemmOp op, Sharder &sharder) {
  if (op.getRole() == GemmRole::Wgrad)
    return replicate(op, sharder);
  Layout rows = *sharder.settle(op.getGroups());
  if (failed(sharder.require(op.getLhsMutable(), rows)))
    return failure();
  for (OpOperand &operand : op->getOpOperands().drop_front().drop_back()) {
    Layout experts = Layout::split(0, sharder.getWholeShape(operand.get()).front().bound);
    if (failed(rows.isDispatched() ? sharder.require(operand, experts)
                                   : sharder.share(operand, rows)))
      return failure();
  }
  if (sharder.getStrategy().features)
    emitRemark(op.getLoc(), RemarkKind::Sharding)
        << "each rank of \"" << sharder.getRanks().getName() << "\" holds all of the layer "
        << op.getLayerAttr() << ": only ep splits experts";
  return sharder.define(op, rows);
}
