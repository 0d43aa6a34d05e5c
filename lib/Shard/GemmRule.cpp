// A GEMM is row-parallel, column-parallel, or multiplies a rank's rows by the whole weight.

#include "Lookahead.h"
#include "dialects/te/Ranks.h"
#include "te/Support/Remarks.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::shard;

/// The axis of the weight that gives the columns of the result.
static int64_t getFreeAxis(GemmOp op) { return op.getRhsDirection() == Direction::Rowwise ? 0 : 1; }

/// The bias and alpha, if the GEMM has them.
static MutableArrayRef<OpOperand> getExtras(GemmOp op) { return op->getOpOperands().drop_front(2); }

static LogicalResult keepWeightWhole(GemmOp op, const Layout &rows, Sharder &sharder) {
  for (OpOperand &operand : op->getOpOperands().drop_front())
    if (failed(sharder.share(operand, rows)))
      return failure();
  return sharder.define(op, rows);
}

static LogicalResult makeColumnParallel(GemmOp op, const Layout &rows, const Lookahead &ahead,
                                        Sharder &sharder) {
  Shape whole = getShape(op.getType());
  Layout columns = Layout::split(std::ssize(whole) - 1, ahead.parts);
  if (failed(sharder.require(op.getRhsMutable(), columns.withAxis(getFreeAxis(op)))))
    return failure();
  for (OpOperand &extra : getExtras(op))
    if (failed(extra.get() == op.getBias() ? sharder.require(extra, columns.withAxis(0))
                                           : sharder.share(extra, columns)))
      return failure();
  if (rows.isWhole())
    return success(succeeded(sharder.share(op.getLhsMutable(), columns)) &&
                   succeeded(sharder.define(op, columns)));

  Value local = op.getLhs();
  op.getLhsMutable().assign(AllGatherOp::create(sharder.getBuilder(),
                                                getWholeType(local.getType(), sharder.getSize()),
                                                local, sharder.getRanks()));
  Layout gathered = columns;
  if (rows.axis > 0)
    gathered.gatheredAxis = rows.axis;
  if (failed(sharder.define(op, gathered)))
    return failure();
  if (!ahead.needsOrder)
    return success();
  return sharder.defineAfter(op, columns, [&](Value product) {
    return sharder.reorder(product, whole, gathered, columns);
  });
}

static LogicalResult makeRowParallel(GemmOp op, const Layout &columns, Sharder &sharder) {
  Shape whole = getShape(op.getType());
  Layout result, partial;
  if (sharder.getStrategy().tokens && sharder.getStrategy().features) {
    int64_t axis = columns.gatheredAxis.value_or(sharder.getTokenAxis(op));
    result = Layout::split(axis, whole[axis].bound);
    if (failed(sharder.checkDivides(op, axis, whole[axis].bound)))
      return failure();
    if (axis > 0)
      partial.gatheredAxis = axis;
  }
  Layout input = columns;
  input.gatheredAxis = partial.gatheredAxis;
  if (failed(sharder.require(op.getLhsMutable(), input)) ||
      failed(sharder.require(op.getRhsMutable(), columns.withAxis(1 - getFreeAxis(op)))))
    return failure();
  for (OpOperand &extra : getExtras(op))
    if (failed(sharder.share(extra, extra.get() == op.getBias() ? result : columns)))
      return failure();

  Value bias = op.getBias();
  op.getBiasMutable().clear();
  ImplicitLocOpBuilder &builder = sharder.getBuilder();
  Type type =
      getTensorType(result.getLocalShape(whole, sharder.getSize()), op.getType().getElementType());
  return failed(sharder.define(op, partial))
             ? failure()
             : sharder.defineAfter(op, result, [&](Value term) -> Value {
                 Value sum =
                     result.isSplit()
                         ? Value(ReduceScatterOp::create(builder, type, term, sharder.getRanks()))
                         : AllReduceOp::create(builder, type, Reduction::Sum, term,
                                               sharder.getRanks());
                 return bias ? AddOp::create(builder, type, sum, bias) : sum;
               });
}

LogicalResult shard::applyRule(GemmOp op, Sharder &sharder) {
  if (op.getLhsDirection() != Direction::Rowwise || sharder.getWholeShape(op.getRhs()).size() != 2)
    return sharder.emitError(op) << "it needs a rowwise lhs and a matrix for its rhs";
  FailureOr<Layout> input = sharder.settle(op.getLhs());
  if (failed(input))
    return failure();
  if (input->cutsColumnsOf(sharder.getWholeShape(op.getLhs())))
    return makeRowParallel(op, *input, sharder);
  if (!sharder.getStrategy().features)
    return keepWeightWhole(op, *input, sharder);

  Lookahead ahead = lookAhead(op, sharder);
  bool canGather = input->isWhole() || (input->isSplit() && input->parts.size() == 1);
  // A weight that is computed, or that another op has needed whole, such as a tied embedding.
  const Layout *weight = sharder.findLayout(op.getRhs());
  bool isWeightWhole = weight && weight->isWhole() && !sharder.isGenerated(op.getRhs());
  if (!ahead.obstacle && canGather && !isWeightWhole)
    return makeColumnParallel(op, *input, ahead, sharder);
  InFlightDiagnostic remark = emitRemark(op.getLoc(), RemarkKind::Sharding)
                              << "each rank of \"" << sharder.getRanks().getName()
                              << "\" holds all of the layer " << op.getLayerAttr() << ": ";
  if (ahead.obstacle)
    remark << ahead.obstacle->getName().getStringRef() << " needs whole rows of its result";
  else if (isWeightWhole)
    remark << describeValue(op.getRhs()) << " is whole already";
  else
    remark << "its input is " << input->describe() << ", which one gather cannot join";
  remark.report();
  return keepWeightWhole(op, *input, sharder);
}
