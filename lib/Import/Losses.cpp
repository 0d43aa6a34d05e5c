#include "lib/Import/Losses.h"

#include "te/Import/ModelNames.h"

using namespace mlir;
using namespace mlir::te;

static Value reduceRows(EntryBuilder &builder, Reduction kind, Value values) {
  return ReduceOp::create(builder, withColumns(values, 1, builder.getF32Type()), kind, values,
                          ReductionScope::PerRow, /*width=*/nullptr);
}

static Value sumAll(EntryBuilder &builder, Value values) {
  return ReduceOp::create(builder, RankedTensorType::get({}, builder.getF32Type()), Reduction::Sum,
                          values, ReductionScope::Scalar, /*width=*/nullptr);
}

static Value sumColumns(EntryBuilder &builder, Value values, int64_t width) {
  return ReduceOp::create(builder, RankedTensorType::get({width}, builder.getF32Type()),
                          Reduction::Sum, values, ReductionScope::PerColumn,
                          builder.getI64IntegerAttr(width));
}

/// Each row's maximum. It cancels in a softmax, which therefore needs no gradient through it.
static Value findShifts(EntryBuilder &builder, Value logits) {
  Value largest = reduceRows(builder, Reduction::Max, logits);
  return StopGradientOp::create(builder, largest.getType(), largest);
}

static Value countTo(EntryBuilder &builder, int64_t count) {
  return IotaOp::create(builder, RankedTensorType::get({count}, builder.getI32Type()), 0);
}

static Scalar atLeastOne(Scalar count) { return apply(ScalarKind::Maximum, {count, 1.0f}); }

Value te::ignorePadding(EntryBuilder &builder, Value labels, Value presence) {
  return builder.labelled("cross_entropy", [&]() -> Value {
    auto ignore = [](Scalar label, Scalar isPresent) {
      Scalar isPadding = isEqual(isPresent, 0.0f);
      return select(isPadding, getIntegerBeside(label, model::kIgnoredLabel), label);
    };
    Value perRow = asPerRow(builder, labels);
    perRow = map(builder, perRow.getType(), ignore, perRow, presence)[0];
    return ReshapeOp::create(builder, labels.getType(), perRow);
  });
}

/// For each expert, the sum of its probabilities over the tokens.
static Value sumProbabilities(EntryBuilder &builder, Value logits, Value presence) {
  Type wide = withElementType(logits.getType(), builder.getF32Type());
  auto exponentiate = [](Scalar logit, Scalar shift) {
    return apply(ScalarKind::Exp, {logit - shift});
  };
  Value powers = map(builder, wide, exponentiate, logits, findShifts(builder, logits))[0];
  auto normalize = [](Scalar power, Scalar sum, Scalar isPresent) {
    return isPresent ? power / sum * isPresent : power / sum;
  };
  Value sums = reduceRows(builder, Reduction::Sum, powers);
  return sumColumns(builder, map(builder, wide, normalize, powers, sums, presence)[0],
                    getColumns(wide));
}

/// For each of `count` experts, how many tokens chose it.
static Value countChoices(EntryBuilder &builder, Value experts, int64_t count, Value presence) {
  // Each choice is broadcast over a run of `count` columns, of which it marks one.
  Type marks = withColumns(experts, getColumns(experts.getType()) * count, builder.getF32Type());
  auto mark = [](Scalar chosen, Scalar expert, Scalar isPresent) {
    return select(isEqual(chosen, expert), isPresent ? ScalarOperand(isPresent) : 1.0f, 0.0f);
  };
  return sumColumns(
      builder, map(builder, marks, mark, experts, countTo(builder, count), presence)[0], count);
}

Value te::buildBalancingLoss(EntryBuilder &builder, ArrayRef<Routing> routings, Value presence) {
  return builder.labelled("balancing", [&]() -> Value {
    int64_t count = getColumns(routings.front().logits.getType());
    int64_t perToken = getColumns(routings.front().experts.getType());
    SmallVector<Value> ofProbabilities, ofChoices;
    for (const Routing &routing : routings) {
      ofProbabilities.push_back(sumProbabilities(builder, routing.logits, presence));
      ofChoices.push_back(countChoices(builder, routing.experts, count, presence));
    }
    Value probabilities = addAll(builder, ofProbabilities), choices = addAll(builder, ofChoices);
    Value products =
        map(builder, choices.getType(), std::multiplies<Scalar>(), probabilities, choices)[0];
    Value total = sumAll(builder, products);
    auto average = [&](Scalar sum, Scalar allChoices) {
      Scalar tokens = atLeastOne(allChoices / float(perToken));
      return sum / tokens / tokens * float(count);
    };
    return map(builder, total.getType(), average, total, sumAll(builder, choices))[0];
  });
}
