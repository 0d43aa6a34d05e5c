// The rule of every op that has an OpMapping. The layout of its matrix decides those of its
// operands and results. An operand that is the same along the split axis is shared, and a result
// that is so is reduced over the ranks.

#include "Sharder.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::shard;

/// The same split of `to` columns that stand for `from`, where one number divides the other.
static Layout scaleParts(Layout layout, int64_t from, int64_t to) {
  for (int64_t &part : layout.parts)
    part = from > to ? part / (from / to) : part * (to / from);
  return layout;
}

namespace {
class MappedRule {
public:
  MappedRule(Operation *op, Sharder &sharder)
      : op(op), mapping(*sharder.findMapping(op)), sharder(sharder) {}

  /// The layout of the matrix that suits the operands. One that has a layout already leads.
  FailureOr<Layout> settle() {
    for (bool isFree : {false, true})
      for (Mapping kind : {Mapping::Full, Mapping::PerRow})
        for (auto [input, how] : llvm::zip_equal(op->getOperands(), mapping.operands)) {
          if (how.kind != kind || sharder.isFree(input) != isFree || sharder.isGenerated(input))
            continue;
          FailureOr<Layout> own = sharder.settle(input);
          if (failed(own))
            return failure();
          if (!own->isWhole())
            return follow(input, how, *own);
          if (kind == Mapping::Full)
            return Layout();
        }
    return Layout();
  }

  LogicalResult apply(const Layout &wanted) {
    layout = mapping.needsOrder ? wanted.inOrder() : wanted;
    if (failed(checkUnit(mapping.segment)))
      return failure();
    for (auto [operand, how] : llvm::zip_equal(op->getOpOperands(), mapping.operands))
      if (failed(match(operand, how)))
        return failure();
    if (auto reduce = dyn_cast<ReduceOp>(op))
      return defineReduction(reduce);
    if (auto iota = dyn_cast<IotaOp>(op))
      return defineIota(iota, layout, sharder);
    if (auto constant = dyn_cast<ConstantOp>(op))
      return defineConstant(constant, layout, sharder);
    return success(llvm::all_of(
        op->getResults(), [&](Value result) { return succeeded(sharder.define(result, layout)); }));
  }

private:
  bool cutsColumns() const { return layout.cutsColumnsOf(mapping.domain); }

  /// The layout of the matrix, if `input` has the layout `own`.
  FailureOr<Layout> follow(Value input, ValueMapping how, const Layout &own) const {
    // A sort numbers and counts only the rows of its own rank.
    if (input.getDefiningOp<SortByExpertOp>())
      return sharder.refuse(op, input);
    if (!own.cutsColumnsOf(mapping.domain))
      return own;
    if (how.kind == Mapping::PerRow)
      return scaleParts(own, how.columns, mapping.getColumns());
    // A gated activation has two columns for each of its result's.
    if (auto parts = findRepeated(own.parts, how.columns / mapping.getColumns()))
      return own.withParts(*parts);
    return sharder.refuse(op, input);
  }

  LogicalResult checkUnit(int64_t unit) const {
    bool hasInput = !mapping.operands.empty() && mapping.operands.front().kind == Mapping::Full;
    Value matrix = hasInput ? op->getOperand(0) : op->getResult(0);
    return success(unit == 1 || !cutsColumns() || llvm::all_of(layout.parts, [&](int64_t part) {
                     return succeeded(sharder.checkDivides(matrix, layout.axis, part, unit));
                   }));
  }

  /// The layout of an operand or a result. It is whole if it is the same along the split axis.
  FailureOr<Layout> project(ValueMapping how) const {
    if (!cutsColumns())
      return how.hasRows() ? layout : Layout();
    if (failed(checkUnit(how.unit)))
      return failure();
    if (how.columns == 0)
      return Layout();
    if (how.kind == Mapping::PerColumn)
      return layout.withAxis(0);
    if (how.kind == Mapping::PerRow)
      return scaleParts(layout, mapping.getColumns(), how.columns);
    return layout.withParts(repeatParts(layout.parts, how.columns / mapping.getColumns()));
  }

  LogicalResult match(OpOperand &operand, ValueMapping how) {
    if (how.kind == Mapping::Opaque)
      return sharder.shareSeed(operand, layout);
    FailureOr<Layout> wanted = project(how);
    if (failed(wanted))
      return failure();
    if (!wanted->isWhole())
      return sharder.require(operand, *wanted);
    // Its gradient would also sum over the padding, where the body's derivative may be infinite.
    Value value = operand.get();
    if (layout.isDispatched() && isa<MapOp>(op) && isFloatTensor(value.getType()) &&
        !sharder.isGenerated(value))
      return sharder.emitError(op)
             << "it broadcasts " << describeValue(value) << " over rows that are "
             << layout.describe() << "; apply that outside the experts, or make it a te.constant";
    return sharder.share(operand, layout);
  }

  LogicalResult defineReduction(ReduceOp reduce) {
    FailureOr<Layout> result = project(mapping.results.front());
    if (failed(result))
      return failure();
    if (cutsColumns() && reduce.getWidth() == mapping.getColumns())
      reduce.removeWidthAttr();
    if (layout.isWhole() || !result->isWhole())
      return sharder.define(reduce, *result);
    if (layout.isDispatched())
      return sharder.refuse(op, reduce.getInput());
    return sharder.reduceOverRanks(reduce, reduce.getKind());
  }

  Operation *op;
  OpMapping mapping;
  Sharder &sharder;
  Layout layout;
};
} // namespace

LogicalResult shard::applyMappedRule(Operation *op, Sharder &sharder) {
  MappedRule rule(op, sharder);
  FailureOr<Layout> layout = rule.settle();
  return failed(layout) ? failure() : rule.apply(*layout);
}

LogicalResult shard::applyMappedRule(Operation *op, const Layout &layout, Sharder &sharder) {
  return MappedRule(op, sharder).apply(layout);
}
