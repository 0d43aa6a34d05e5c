// The layout of an op's matrix decides those of its operands and results. An operand that is the
// same along the split axis is shared, and a result that is so has to be reduced over the ranks.

#include "MappedRules.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::shard;

static bool isSeed(Value value) { return getElementType(value.getType()).isInteger(64); }

bool shard::followsMapping(Operation *op) {
  auto mapped = dyn_cast<DimensionMappingOpInterface>(op);
  auto linesUp = [&](OpOperand &operand) {
    return isa<RankedTensorType>(operand.get().getType()) &&
           (mapped.getOperandMapping(operand) != Mapping::Opaque || isSeed(operand.get()));
  };
  auto isMatrix = [&](OpResult result) {
    return isa<RankedTensorType>(result.getType()) &&
           mapped.getResultMapping(result) == Mapping::Full;
  };
  return mapped && !isa<ConcatOp>(op) && llvm::all_of(op->getOpOperands(), linesUp) &&
         (isa<ReduceOp>(op) || llvm::all_of(op->getResults(), isMatrix));
}

// Only floats can be transposed into another order, and values for each row may be held whole.
bool shard::needsRowOrder(DimensionMappingOpInterface op) {
  auto needsOrder = [](Mapping mapping, Value value) {
    return mapping == Mapping::PerRow ||
           (mapping == Mapping::Full && !isFloatTensor(value.getType()));
  };
  return llvm::any_of(
             op->getOpOperands(),
             [&](OpOperand &each) { return needsOrder(op.getOperandMapping(each), each.get()); }) ||
         llvm::any_of(op->getResults(),
                      [&](OpResult each) { return needsOrder(op.getResultMapping(each), each); });
}

int64_t shard::getFollowingColumns(Mapping mapping, ArrayRef<Dim> shape, ArrayRef<Dim> domain) {
  switch (mapping) {
  case Mapping::Full:
    return shape.empty() ? 0 : shape.back().bound;
  case Mapping::PerRow:
    return shape.size() == domain.size() && shape.back().bound > 1 ? shape.back().bound : 0;
  case Mapping::PerColumn:
    return shape.back() == domain.back() ? shape.back().bound : 0;
  case Mapping::Scalar:
  case Mapping::Opaque:
    return 0;
  }
  llvm_unreachable("unknown mapping");
}

static Layout scaleParts(Layout layout, int64_t from, int64_t to) {
  for (int64_t &part : layout.parts)
    part = from > to ? part / (from / to) : part * (to / from);
  return layout;
}

namespace {
class MappedRule {
public:
  MappedRule(DimensionMappingOpInterface op, Sharder &sharder)
      : op(op), sharder(sharder), matrix(isa<ReduceOp>(op) ? op->getOperand(0) : op->getResult(0)),
        domain(sharder.getWholeShape(matrix)) {}

  /// The layout of the matrix that suits the operands.
  FailureOr<Layout> settle() {
    OpOperand *leader = findLeader();
    if (!leader)
      return Layout();
    Value input = leader->get();
    FailureOr<Layout> layout = sharder.settle(input);
    if (failed(layout) || layout->isWhole())
      return layout;
    // A sort numbers and counts the rows of its own rank.
    if (input.getDefiningOp<SortByExpertOp>())
      return sharder.refuse(op, input);
    if (!layout->cutsColumnsOf(domain))
      return layout;
    int64_t columns = sharder.getWholeShape(input).back().bound;
    if (columns <= getColumns())
      return scaleParts(*layout, columns, getColumns());
    if (auto parts = findRepeated(layout->parts, columns / getColumns()))
      return layout->withParts(*parts);
    return sharder.refuse(op, input);
  }

  LogicalResult apply(const Layout &given) {
    layout = needsRowOrder(op) ? given.inOrder() : given;
    // A whole row is the only segment that a reduction can spread over the ranks.
    int64_t segment = getSegmentColumns();
    if (segment && failed(checkSegments(segment)))
      return failure();
    for (OpOperand &operand : op->getOpOperands())
      if (failed(match(operand)))
        return failure();
    if (auto reduce = dyn_cast<ReduceOp>(*op))
      return defineReduction(reduce);
    if (auto iota = dyn_cast<IotaOp>(*op))
      return defineIndices(iota, layout, sharder);
    if (auto constant = dyn_cast<ConstantOp>(*op))
      return defineConstant(constant, layout, sharder);
    return success(llvm::all_of(
        op->getResults(), [&](Value result) { return succeeded(sharder.define(result, layout)); }));
  }

private:
  int64_t getColumns() const { return domain.back().bound; }

  /// The columns that must stay on one rank. Those of a reduction follow from its result.
  int64_t getSegmentColumns() { return isa<ReduceOp>(op) ? 0 : op.getSegmentColumns(); }

  /// The operand whose layout the others follow. One that has a layout already goes first.
  OpOperand *findLeader() {
    for (bool isFree : {false, true})
      for (Mapping mapping : {Mapping::Full, Mapping::PerRow})
        for (OpOperand &operand : op->getOpOperands()) {
          Value value = operand.get();
          if (getMapping(operand) == mapping && sharder.isFree(value) == isFree &&
              !sharder.isGenerated(value) &&
              (mapping == Mapping::Full || !sharder.findLayout(value).value_or(kUnknown).isWhole()))
            return &operand;
        }
    return nullptr;
  }

  Mapping getMapping(OpOperand &operand) { return mappings[operand.getOperandNumber()]; }

  LogicalResult checkSegments(int64_t size) {
    Value named =
        op->getNumOperands() > 0 && mappings.front() == Mapping::Full ? op->getOperand(0) : matrix;
    return success(!layout.cutsColumnsOf(domain) || llvm::all_of(layout.parts, [&](int64_t part) {
      return succeeded(sharder.checkDivides(named, layout.axis, part, size));
    }));
  }

  /// The layout of an operand or a result. It is whole if it is the same along the split axis.
  FailureOr<Layout> project(Mapping mapping, Value value) {
    if (!layout.cutsColumnsOf(domain))
      return mapping == Mapping::Full || mapping == Mapping::PerRow ? layout : Layout();
    Shape shape = sharder.getWholeShape(value);
    int64_t columns = getFollowingColumns(mapping, shape, domain);
    if (mapping == Mapping::Full)
      return layout.withParts(repeatParts(layout.parts, columns / getColumns()));
    if (mapping == Mapping::PerColumn && columns)
      return layout.withAxis(0);
    // Each rank needs whole periods of a vector that repeats, and whole segments of a row.
    if (mapping == Mapping::PerColumn && failed(checkSegments(shape.back().bound)))
      return failure();
    if (!columns)
      return Layout();
    if (failed(checkSegments(getColumns() / columns)))
      return failure();
    return scaleParts(layout, getColumns(), columns);
  }

  LogicalResult match(OpOperand &operand) {
    Value value = operand.get();
    if (isSeed(value))
      return sharder.shareSeed(operand, layout);
    FailureOr<Layout> wanted = project(getMapping(operand), value);
    if (failed(wanted))
      return failure();
    if (!wanted->isWhole())
      return sharder.require(operand, *wanted);
    // Its gradient would sum over the padding too, where the body's derivative may be infinite.
    if (layout.isDispatched() && isa<MapOp>(op) && isFloatTensor(value.getType()) &&
        !sharder.isGenerated(value))
      return sharder.emitError(op)
             << "it broadcasts " << describeValue(value)
             << " over rows that are with the ranks of their experts; apply that before te.permute "
                "or after te.unpermute, or make it a te.constant";
    return sharder.share(operand, layout);
  }

  LogicalResult defineReduction(ReduceOp reduce) {
    FailureOr<Layout> result = project(op.getResultMapping(op->getOpResult(0)), reduce);
    if (failed(result))
      return failure();
    if (layout.cutsColumnsOf(domain) && reduce.getWidth() == getColumns())
      reduce.removeWidthAttr();
    if (layout.isWhole() || !result->isWhole())
      return sharder.define(reduce, *result);
    if (layout.isDispatched())
      return sharder.refuse(op, reduce.getInput());
    return sharder.reduceOverRanks(reduce, reduce.getKind());
  }

  static inline const Layout kUnknown{.kind = Layout::Kind::Own};

  DimensionMappingOpInterface op;
  Sharder &sharder;
  Value matrix;
  Shape domain;
  SmallVector<Mapping> mappings;
  Layout layout;
};
} // namespace
