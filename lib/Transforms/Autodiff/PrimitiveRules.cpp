// The gradients of the primitives that have no body, and of reductions that span ranks.

#include "Differentiable.h"
#include "dialects/te/Scalar.h"

using namespace mlir;
using namespace mlir::te;

namespace {

/// A `te.reduce max` whose elements may lie on several ranks, which te.all_reduce then combines.
struct Maximum {
  explicit Maximum(Value result) : result(result) {
    Operation *op = result.getDefiningOp();
    for (AllReduceOp across;
         (across = dyn_cast_if_present<AllReduceOp>(op)) && across.getKind() == Reduction::Max;
         op = across.getInput().getDefiningOp())
      groups.push_back(across.getRanks());
    if (auto found = dyn_cast_if_present<ReduceOp>(op); found && found.getKind() == Reduction::Max)
      local = found;
  }

  /// Reduces `values` over the same elements, to FP32.
  Value reduceAlike(ImplicitLocOpBuilder &builder, Reduction kind, Value values) {
    Type type = withElementType(result.getType(), builder.getF32Type());
    values = ReduceOp::create(builder, type, kind, values, local.getScope(), local.getWidthAttr());
    for (RankGroupAttr ranks : groups)
      values = AllReduceOp::create(builder, type, kind, values, ranks);
    return values;
  }

  Value result;
  /// Null if `result` is no such maximum.
  ReduceOp local;
  SmallVector<RankGroupAttr> groups;
};

struct Rules : Pullback {
  void apply(ReduceOp op) const {
    if (op.getKind() == Reduction::Max)
      return shareAmongTies(Maximum(op));
    Value input = op.getInput();
    gradients.add(input, map(builder, input.getType(), std::identity(), grad)[0]);
  }

  static LogicalResult verify(AllReduceOp op, const Activity &) {
    if (op.getKind() == Reduction::Sum || Maximum(op).local)
      return success();
    return op.emitOpError() << "has a gradient only as a sum, or as the maximum of a te.reduce "
                               "max; compile with --inference";
  }

  void apply(AllReduceOp op) const {
    if (op.getKind() == Reduction::Max)
      return shareAmongTies(Maximum(op));
    gradients.add(op.getInput(), grad);
  }

  /// Turning back is turning on and negating, in the columns that turn.
  void apply(RotateHalfOp op) const {
    Value input = op.getInput();
    Value turned =
        RotateHalfOp::create(builder, grad, op.getHeadDim(), op.getRotaryDim(), op.getDistance());
    Value signs = op.getRotaryDim() < op.getHeadDim() ? createSigns(op) : Value();
    auto negate = [](Scalar x, Scalar sign) { return sign ? x * sign : -x; };
    gradients.add(input, map(builder, input.getType(), negate, turned, signs)[0]);
  }

  void apply(GatherRowsOp op) const {
    derive<ScatterAddRowsOp>(op.getTable(), grad, op.getIndices(),
                             getMaxRows(op.getTable().getType()));
  }

  void apply(ScatterAddRowsOp op) const {
    derive<GatherRowsOp>(op.getUpdates(), grad, op.getIndices());
  }

  static bool passesGradient(StopGradientOp, OpResult, OpOperand &) { return false; }
  static void apply(StopGradientOp) { llvm_unreachable("its result is never active"); }

private:
  void shareAmongTies(Maximum maximum) const {
    Value input = maximum.local.getInput(), largest = maximum.result;
    // A maximum that was rounded equals no element.
    Type element = getElementType(largest.getType());
    if (!element.isF32() && element != getElementType(input.getType()))
      largest = maximum.reduceAlike(builder, Reduction::Max, input);
    // A NaN spoils the whole gradient, also where a maximum over ranks has dropped it.
    auto mark = [&](Scalar x, Scalar most) {
      if (maximum.groups.empty())
        return select(isEqual(x, most), 1.0f, 0.0f);
      return select(isEqual(x, most), 1.0f, select(isEqual(x, x), 0.0f, x));
    };
    Type wide = withElementType(input.getType(), builder.getF32Type());
    Value ties = map(builder, wide, mark, input, largest)[0];
    Value counts = maximum.reduceAlike(builder, Reduction::Sum, ties);
    Value shares = map(builder, counts.getType(), std::divides<Scalar>(), grad, counts)[0];
    gradients.add(input, map(builder, input.getType(), std::multiplies<Scalar>(), ties, shares)[0]);
  }

  /// -1 for each column that turns, and 1 for the others.
  Value createSigns(RotateHalfOp op) const {
    // Beside a vector, a shorter one would be stretched and not repeated.
    int64_t length =
        op.getType().getRank() == 1 ? getColumns(op.getType()) : op.getSegmentColumns();
    SmallVector<float> signs;
    for (int64_t column : llvm::seq(length))
      signs.push_back(column % op.getHeadDim() < op.getRotaryDim() ? -1 : 1);
    return ConstantOp::create(builder, getTensorType(Dim{length}, builder.getF32Type()),
                              builder.getDenseF32ArrayAttr(signs));
  }
};

} // namespace

void te::attachPrimitiveRules(MLIRContext &context) {
  attachRules<Rules, ReduceOp, AllReduceOp, RotateHalfOp, GatherRowsOp, ScatterAddRowsOp,
              StopGradientOp>(context);
}
