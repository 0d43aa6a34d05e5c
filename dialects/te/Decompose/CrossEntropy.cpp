#include "dialects/te/Decompose/CrossEntropy.h"

#include "dialects/te/Ranks.h"
#include "dialects/te/Scalar.h"

using namespace mlir;
using namespace mlir::te;

constexpr StringLiteral kLabel = "cross_entropy";
/// The vocabulary is padded to whole tiles, so that no GEMM needs a padded copy of the logits.
constexpr int64_t kTile = 128;
/// A longer row of logits is first reduced tile by tile, which its GEMM can do as its epilogue.
constexpr int64_t kLongestWholeRow = 16384;

/// What multiplies the gradient of the logits until the backward pass. Most probabilities would be
/// subnormal in FP16, and a loss scale is not yet known.
static float getHeadroom(LinearCrossEntropyOp op) {
  return op.getInput().getType().getElementType().isF16() ? 1024 : 1;
}

static Type withColumns(Value value, int64_t columns, Type element) {
  Shape shape = getRowShape(value.getType());
  shape.push_back({columns});
  return getTensorType(shape, element);
}

static Type widen(Value value) {
  return withElementType(value.getType(), Float32Type::get(value.getContext()));
}

static Type getMatrixType(int64_t rows, Value like) {
  return RankedTensorType::get({rows, getColumns(like.getType())}, getElementType(like.getType()));
}

static Value sliceRows(ImplicitLocOpBuilder &builder, Value matrix, int64_t first, int64_t rows) {
  return builder.createOrFold<SliceOp>(getMatrixType(rows, matrix), matrix, 0, first);
}

/// Gives `parts` numbers for each row.
static Value reduceRows(ImplicitLocOpBuilder &builder, Reduction kind, Value values,
                        int64_t parts = 1) {
  return ReduceOp::create(builder, withColumns(values, parts, builder.getF32Type()), kind, values,
                          ReductionScope::PerRow,
                          builder.getI64IntegerAttr(getColumns(values.getType()) / parts));
}

static Value sumAll(ImplicitLocOpBuilder &builder, Value values) {
  return ReduceOp::create(builder, RankedTensorType::get({}, builder.getF32Type()), Reduction::Sum,
                          values, ReductionScope::Scalar, /*width=*/nullptr);
}

/// For each row one more than its label, 0 if it is ignored, and NaN if it is bad. A row of zeros
/// is thus padding.
static Value encodeTargets(ImplicitLocOpBuilder &builder, LinearCrossEntropyOp op) {
  Value labels = ReshapeOp::create(builder, withColumns(op.getInput(), 1, builder.getI32Type()),
                                   op.getLabels());
  auto encode = [&](Scalar label) {
    auto integer = [&](int64_t number) { return getIntegerBeside(label, int32_t(number)); };
    Scalar isNegative = isGreater(integer(0), label);
    Scalar isPast = isGreater(label, integer(op.getVocabulary() - 1));
    Scalar target = toFloat(label) + 1.0f;
    target = select(apply(ScalarKind::Or, {isNegative, isPast}),
                    std::numeric_limits<float>::quiet_NaN(), target);
    return select(isEqual(label, integer(int64_t(op.getIgnoreIndex()))), 0.0f, target);
  };
  return map(builder, widen(labels), encode, labels)[0];
}

/// The targets among this rank's rows of the weight. Those of other ranks are not positive.
static Value findOwnTargets(ImplicitLocOpBuilder &builder, LinearCrossEntropyOp op, Value targets) {
  if (!op.getRanksAttr())
    return targets;
  auto share = float(getMaxRows(op.getWeight().getType()));
  auto shift = [&](Scalar target, Scalar rank) {
    Scalar own = fma(toFloat(rank), -share, target);
    return select(isGreater(own, share), 0.0f, own);
  };
  return map(builder, targets.getType(), shift, targets, createRank(builder, op.getRanksAttr()))[0];
}

/// 1 for a row that counts, 0 for one that does not, and NaN for a bad label.
static Scalar weigh(Scalar target) { return apply(ScalarKind::Minimum, {target, 1.0f}); }

static Scalar divideByCount(Scalar value, Scalar count) {
  return count ? value / apply(ScalarKind::Maximum, {count, 1.0f}) : value;
}

/// The index that each row of `matrix` would have at the bounds.
static Value placeRows(ImplicitLocOpBuilder &builder, Value matrix) {
  Shape rows = getRowShape(matrix.getType());
  Type perRow = withColumns(matrix, 1, builder.getI32Type());
  SmallVector<Value> indices;
  for (size_t axis : llvm::seq(rows.size()))
    indices.push_back(IotaOp::create(builder, perRow, axis));
  Value places = createMap(builder, perRow, indices, [&](ArrayRef<Scalar> each) {
    Scalar place = each.front();
    for (auto [index, dim] : llvm::drop_begin(llvm::zip_equal(each, rows))) {
      place = apply(ScalarKind::MulI, {place, getIntegerBeside(place, int32_t(dim.bound))});
      place = apply(ScalarKind::AddI, {place, index});
    }
    return Scalars{place};
  })[0];
  return ReshapeOp::create(builder, getTensorType(rows, builder.getI32Type()), places);
}

/// The same `rows`, once `matrix` has been computed. Without that, fusion would finish all chunks
/// in one kernel at the end, or a side stream would run a product late. Either keeps every chunk.
static Value waitFor(ImplicitLocOpBuilder &builder, Value rows, Value matrix) {
  Value first = ReshapeOp::create(
      builder, getTensorType(Dim{getColumns(matrix.getType())}, getElementType(matrix.getType())),
      sliceRows(builder, matrix, 0, 1));
  auto keep = [](Scalar x, Scalar any) {
    return apply(ScalarKind::Maximum, {x, apply(ScalarKind::MinNum, {x, any})});
  };
  return map(builder, rows.getType(), keep, rows, first)[0];
}

namespace {
/// The formulas of one element of the padded logits.
class Logit {
public:
  Logit(LinearCrossEntropyOp op, Scalar product, Scalar column)
      : vocabulary(op.getVocabulary()), smoothing(op.getLabelSmoothing().convertToFloat()),
        column(column), value(product) {
    if (float cap = op.getSoftcap().convertToFloat(); cap > 0) {
      tanh = apply(ScalarKind::Tanh, {product * (1 / cap)});
      value = tanh * cap;
    }
    if (int64_t own = getMaxRows(op.getWeight().getType()); own % kTile != 0)
      isPadding = isGreater(column, getIntegerBeside(column, int32_t(own - 1)));
  }

  Scalar getMasked() const {
    return isPadding ? select(isPadding, -std::numeric_limits<float>::infinity(), value) : value;
  }
  Scalar exponentiate(Scalar shift) const { return apply(ScalarKind::Exp, {getMasked() - shift}); }

  /// Its probability under the smoothed label.
  Scalar getShare(Scalar target) const {
    float even = smoothing / float(vocabulary);
    Scalar share = select(isTarget(target), 1 - smoothing + even, even);
    return isPadding && even > 0 ? select(isPadding, 0.0f, share) : share;
  }
  Scalar getTimesShare(Scalar target) const {
    return smoothing > 0 ? getShare(target) * value : select(isTarget(target), value, 0.0f);
  }

  /// From the gradient of the capped logit to that of the product.
  Scalar pullBack(Scalar grad) const { return tanh ? grad * fma(-tanh, tanh, 1.0f) : grad; }

private:
  Scalar isTarget(Scalar target) const {
    Scalar label = target - 1.0f;
    return isEqual(toFloat(column), label);
  }

  int64_t vocabulary;
  float smoothing;
  Scalar column, value, tanh, isPadding;
};

/// For each row: its largest logit, the sum of the exponentials below that, and the mean logit
/// under the smoothed label.
struct RowSums {
  Value largest, powers, picked;
};
} // namespace

/// A sum of exponentials below `shift`, as one below `most`. If all of its logits are -inf, the sum
/// is NaN but stands for 0.
static Scalar rescale(Scalar sum, Scalar shift, Scalar most) {
  return select(isEqual(shift, -std::numeric_limits<float>::infinity()), 0.0f,
                sum * apply(ScalarKind::Exp, {shift - most}));
}

static RowSums sumOverRanks(ImplicitLocOpBuilder &builder, RowSums own, RankGroupAttr ranks) {
  Type type = own.largest.getType();
  auto reduce = [&](Reduction kind, Value term) -> Value {
    return AllReduceOp::create(builder, type, kind, term, ranks);
  };
  Value largest = reduce(Reduction::Max, own.largest);
  Value powers = map(builder, type, rescale, own.powers, own.largest, largest)[0];
  return {largest, reduce(Reduction::Sum, powers), reduce(Reduction::Sum, own.picked)};
}

static RowSums sumLogits(ImplicitLocOpBuilder &builder, LinearCrossEntropyOp op, Value logits,
                         Value columns, Value targets) {
  int64_t width = getColumns(logits.getType()),
          parts = width > kLongestWholeRow ? width / kTile : 1;
  Type wide = widen(logits);
  auto mask = [&](Scalar product, Scalar column) { return Logit(op, product, column).getMasked(); };
  Value shifts =
      reduceRows(builder, Reduction::Max, map(builder, wide, mask, logits, columns)[0], parts);
  auto expand = [&](Scalar product, Scalar column, Scalar shift, Scalar target) {
    Logit logit(op, product, column);
    return Scalars{logit.exponentiate(shift), logit.getTimesShare(target)};
  };
  ValueRange terms = map(builder, {wide, wide}, expand, logits, columns, shifts, targets);
  Value powers = reduceRows(builder, Reduction::Sum, terms[0], parts);
  Value picked = reduceRows(builder, Reduction::Sum, terms[1], parts);
  if (parts == 1)
    return {shifts, powers, picked};

  Value largest = reduceRows(builder, Reduction::Max, shifts);
  powers = map(builder, powers.getType(), rescale, powers, shifts, largest)[0];
  return {largest, reduceRows(builder, Reduction::Sum, powers),
          reduceRows(builder, Reduction::Sum, picked)};
}

Value ChunkedCrossEntropy::multiply(GemmRole role, Type result, Value lhs, Value rhs) {
  using enum Direction;
  if (role != GemmRole::Fprop && getHeadroom(op) != 1)
    result = withElementType(result, builder.getF32Type());
  return GemmOp::create(builder, result, role, lhs, role == GemmRole::Wgrad ? Columnwise : Rowwise,
                        rhs, role == GemmRole::Fprop ? Rowwise : Columnwise, /*bias=*/Value(),
                        op.getLayer(), op.getRecipeAttr());
}

Value ChunkedCrossEntropy::addChunk(Value rows, Value targets, bool isLast) {
  int64_t width = getMaxRows(weight.getType());
  Value logits = multiply(GemmRole::Fprop, withColumns(rows, width, getElementType(rows.getType())),
                          rows, weight);
  Value columns = IotaOp::create(builder, RankedTensorType::get({width}, builder.getI32Type()), 0);
  Value ownTargets = findOwnTargets(builder, op, targets);
  RowSums sums = sumLogits(builder, op, logits, columns, ownTargets);
  if (op.getRanksAttr())
    sums = sumOverRanks(builder, sums, op.getRanksAttr());

  float z = op.getZLoss().convertToFloat();
  auto lose = [&](Scalar largest, Scalar powers, Scalar picked, Scalar target) {
    Scalar logarithm = apply(ScalarKind::Log, {powers}), logSum = largest + logarithm;
    Scalar own = largest - picked + logarithm;
    own = (z > 0 ? fma(logSum * z, logSum, own) : own) * weigh(target);
    return Scalars{select(isEqual(target, 0.0f), 0.0f, own), logSum};
  };
  Type perRow = targets.getType();
  ValueRange results =
      map(builder, {perRow, perRow}, lose, sums.largest, sums.powers, sums.picked, targets);
  if (!wanted.ofInput && !wanted.ofWeight)
    return results[0];

  auto differentiate = [&](Scalar product, Scalar column, Scalar logSum, Scalar target,
                           Scalar own) {
    Logit logit(op, product, column);
    Scalar probability = logit.exponentiate(logSum);
    if (z > 0)
      probability = probability * fma(logSum, 2 * z, 1.0f);
    Scalar grad = logit.pullBack(probability - logit.getShare(own ? own : target));
    return grad * (weigh(target) * getHeadroom(op));
  };
  Value grad = map(builder, logits.getType(), differentiate, logits, columns, results[1], targets,
                   op.getRanksAttr() ? ownTargets : Value())[0];
  if (wanted.ofInput)
    inputGradients.push_back(multiply(GemmRole::Dgrad, rows.getType(), grad, weight));
  if (wanted.ofWeight) {
    Value part = multiply(GemmRole::Wgrad, weight.getType(), grad, rows);
    weightGradient = weightGradient ? AddOp::create(builder, isLast ? part.getType() : widen(part),
                                                    weightGradient, part)
                                    : part;
  }
  return results[0];
}

/// No slice cuts a run-time size, so the rows are first laid out in a matrix of fixed sizes.
Value ChunkedCrossEntropy::addChunks(Value targets) {
  Value input = op.getInput();
  int64_t rows = getMaxRows(input.getType()), most = int64_t(op.getChunkRows());
  int64_t chunks = llvm::divideCeilSigned(rows, most);
  int64_t size =
      std::min<int64_t>(most, llvm::alignTo(llvm::divideCeilSigned(rows, chunks), kTile));
  places = placeRows(builder, input);
  for (Value *each : {&input, &targets})
    *each = ScatterAddRowsOp::create(builder, getMatrixType(chunks * size, *each), *each, places,
                                     chunks * size);

  Type ofChunks = RankedTensorType::get({chunks, size}, builder.getF32Type());
  Value targetsOfChunks = ReshapeOp::create(builder, ofChunks, targets);

  SmallVector<Value> losses;
  for (int64_t chunk : llvm::seq(chunks)) {
    Value own = sliceRows(builder, input, chunk * size, size);
    if (weightGradient)
      own = waitFor(builder, own, weightGradient);
    if (chunk > 0)
      own = waitFor(builder, own, wanted.ofInput ? inputGradients.back() : losses.back());
    // A reshaped slice is copied. The kernels of all chunks then have no offset to differ by, and
    // are compiled once.
    Value ownTargets = ReshapeOp::create(builder, getMatrixType(size, targets),
                                         sliceRows(builder, targetsOfChunks, chunk, 1));
    losses.push_back(addChunk(own, ownTargets, chunk + 1 == chunks));
  }
  // With a row for each chunk, since no tile program sums over the parts of a concatenation.
  return ReshapeOp::create(builder, ofChunks,
                           ConcatOp::create(builder, targets.getType(), losses, 0));
}

ChunkedCrossEntropy::ChunkedCrossEntropy(LinearCrossEntropyOp op, OpBuilder &outer,
                                         Gradients wanted)
    : op(op), builder(op.getLoc(), outer), wanted(wanted), weight(op.getWeight()) {
  builder.setInsertionPoint(op);
  Operation *previous = op->getPrevNode();
  int64_t vocabulary = getMaxRows(weight.getType());
  if (auto padded = int64_t(llvm::alignTo(vocabulary, kTile)); padded != vocabulary) {
    Value zeros = ZerosOp::create(builder, getMatrixType(padded - vocabulary, weight));
    weight = ConcatOp::create(builder, getMatrixType(padded, weight), ValueRange{weight, zeros}, 0);
  }
  Value targets = encodeTargets(builder, op);
  if (!op.getSum())
    count = sumAll(builder, map(builder, targets.getType(), weigh, targets)[0]);
  bool isOneChunk = getMaxRows(targets.getType()) <= int64_t(op.getChunkRows());
  loss = sumAll(builder, isOneChunk ? addChunk(op.getInput(), targets, /*isLast=*/true)
                                    : addChunks(targets));
  if (count)
    loss = map(builder, loss.getType(), divideByCount, loss, count)[0];
  auto label = op->getAttrOfType<StringAttr>(kLabelAttr);
  for (Operation *built = op->getPrevNode(); built != previous; built = built->getPrevNode())
    if (isa<MapOp, ReduceOp>(built))
      built->setAttr(kLabelAttr, label ? label : builder.getStringAttr(kLabel));
}

Value ChunkedCrossEntropy::scale(ImplicitLocOpBuilder &backward, Value unscaled, Value grad,
                                 Type type) {
  auto multiply = [&](Scalar element, Scalar ofLoss, Scalar counted) {
    return element * divideByCount(ofLoss / getHeadroom(op), counted);
  };
  Value scaled = map(backward, type, multiply, unscaled, grad, count)[0];
  scaled.getDefiningOp()->setAttr(kLabelAttr, backward.getStringAttr(kLabel + "_grad"));
  return scaled;
}

Value ChunkedCrossEntropy::finishInputGradient(ImplicitLocOpBuilder &backward, Value grad) {
  Type type = op.getInput().getType();
  Value whole = inputGradients.front();
  if (places) {
    int64_t rows = getMaxRows(whole.getType()) * std::ssize(inputGradients);
    whole = ConcatOp::create(backward, getMatrixType(rows, whole), inputGradients, 0);
    whole = GatherRowsOp::create(backward, withElementType(type, getElementType(whole.getType())),
                                 whole, places);
  }
  return scale(backward, whole, grad, type);
}

Value ChunkedCrossEntropy::finishWeightGradient(ImplicitLocOpBuilder &backward, Value grad) {
  Type type = op.getWeight().getType();
  return scale(backward, sliceRows(backward, weightGradient, 0, getMaxRows(type)), grad, type);
}

SmallVector<Value> LinearCrossEntropyOp::decompose(ImplicitLocOpBuilder &builder) {
  return {ChunkedCrossEntropy(*this, builder, {}).getLoss()};
}

std::string LinearCrossEntropyOp::getCompositeLabel() { return ""; }
