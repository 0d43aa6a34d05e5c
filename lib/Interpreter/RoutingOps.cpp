// The choice of experts, and the moves between tokens and their rows.

#include "Frame.h"

#include <numeric>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;

using Doubles = std::vector<double>;
using Indices = std::vector<int64_t>;

/// The elements of `value`, each of which must be one of `count` experts or rows.
static llvm::Expected<Indices> getIndices(Operation *op, StringRef name, Value value, int64_t count,
                                          const Frame &frame) {
  Indices indices = frame.get(value).toIntegers();
  for (int64_t index : indices)
    if (index < 0 || index >= count)
      return refuse(op, "{0} holds {1}, but must hold numbers from 0 to {2}", name, index,
                    count - 1);
  return indices;
}

/// Makes the exponentials of `logarithms` add up to one.
static void normalize(Doubles &logarithms) {
  double largest = *llvm::max_element(logarithms), sum = 0;
  for (double value : logarithms)
    sum += std::exp(value - largest);
  for (double &value : logarithms)
    value = (value - largest) - std::log(sum);
}

/// As logarithms, scores that are too small for any format can still be renormalized.
static Doubles getLogScores(Score score, ArrayRef<float> logits) {
  Doubles values(logits.begin(), logits.end());
  if (score == Score::Softmax)
    normalize(values);
  else
    for (double &value : values)
      value = std::min(value, 0.0) - std::log1p(std::exp(-std::abs(value)));
  return values;
}

static Doubles getWeights(const Doubles &logScores, ArrayRef<int64_t> chosen, bool renormalize) {
  Doubles weights;
  for (int64_t expert : chosen)
    weights.push_back(logScores[expert]);
  if (renormalize)
    normalize(weights);
  for (double &weight : weights)
    weight = std::exp(weight);
  return weights;
}

static Indices chooseLargest(ArrayRef<float> logits, int64_t count) {
  Indices order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  auto beats = [&](int64_t a, int64_t b) {
    return !std::isnan(logits[b]) && (std::isnan(logits[a]) || logits[a] > logits[b]);
  };
  std::partial_sort(order.begin(), order.begin() + count, order.end(),
                    [&](int64_t a, int64_t b) { return beats(a, b) || (a < b && !beats(b, a)); });
  order.resize(count);
  return order;
}

void interpreter::evaluate(RouteOp op, Frame &frame) {
  int64_t offered = getColumns(op.getLogits().getType());
  Floats logits = frame.getFloats(op.getLogits()), weights;
  Indices experts;
  for (size_t first = 0; first < logits.size(); first += offered) {
    ArrayRef<float> row = ArrayRef(logits).slice(first, offered);
    Indices chosen = chooseLargest(row, getColumns(op.getExperts().getType()));
    llvm::append_range(experts, chosen);
    llvm::append_range(weights,
                       getWeights(getLogScores(op.getScore(), row), chosen, op.getRenormalize()));
  }
  frame.setFloats(op.getWeights(), weights);
  frame.setIntegers(op.getExperts(), experts);
}

/// The gradient of one token's logits.
static Doubles getLogitGradient(RouteGradOp op, ArrayRef<float> logits, ArrayRef<int64_t> chosen,
                                ArrayRef<float> grad) {
  Doubles logScores = getLogScores(op.getScore(), logits);
  Doubles weights = getWeights(logScores, chosen, op.getRenormalize());
  double total = std::inner_product(weights.begin(), weights.end(), grad.begin(), 0.0);
  // First that of the logarithms of the scores.
  Doubles result(logits.size());
  for (auto [expert, weight, gradient] : llvm::zip_equal(chosen, weights, grad))
    result[expert] += weight * (op.getRenormalize() ? gradient - total : gradient);
  for (auto [value, logScore] : llvm::zip_equal(result, logScores)) {
    if (op.getScore() == Score::Sigmoid)
      value *= -std::expm1(logScore);
    else if (!op.getRenormalize())
      value -= std::exp(logScore) * total;
  }
  return result;
}

llvm::Error interpreter::evaluate(RouteGradOp op, Frame &frame) {
  int64_t offered = getColumns(op.getType()), chosen = getColumns(op.getExperts().getType());
  llvm::Expected<Indices> experts = getIndices(op, "experts", op.getExperts(), offered, frame);
  if (!experts)
    return experts.takeError();
  Floats logits = frame.getFloats(op.getLogits()), grad = frame.getFloats(op.getGrad()), result;
  for (int64_t token : llvm::seq(frame.get(op.getLogits()).getRows()))
    llvm::append_range(result,
                       getLogitGradient(op, ArrayRef(logits).slice(token * offered, offered),
                                        ArrayRef(*experts).slice(token * chosen, chosen),
                                        ArrayRef(grad).slice(token * chosen, chosen)));
  frame.setFloats(op, result);
  return llvm::Error::success();
}

llvm::Error interpreter::evaluate(SortByExpertOp op, Frame &frame) {
  int64_t groups = getColumns(op.getGroupSizes().getType());
  llvm::Expected<Indices> experts = getIndices(op, "experts", op.getExperts(), groups, frame);
  if (!experts)
    return experts.takeError();
  Indices sizes(groups), next(groups), rows;
  for (int64_t expert : *experts)
    ++sizes[expert];
  std::exclusive_scan(sizes.begin(), sizes.end(), next.begin(), int64_t(0));
  for (int64_t expert : *experts)
    rows.push_back(next[expert]++);
  frame.setIntegers(op.getRows(), rows);
  frame.setIntegers(op.getGroupSizes(), sizes);
  return llvm::Error::success();
}

namespace {
/// One element of `rows`, with the first elements of the token and of the row that it pairs.
struct Choice {
  size_t index;
  int64_t token, row;
};
} // namespace

/// Calls `body` with each choice in order, for tokens of `width` columns.
template <class Op>
static llvm::Error forEachChoice(Op op, int64_t width, const Frame &frame,
                                 function_ref<void(Choice)> body) {
  Tensor tensor = frame.get(op.getRows());
  llvm::Expected<Indices> rows = getIndices(op, "rows", op.getRows(), tensor.getElements(), frame);
  if (!rows)
    return rows.takeError();
  std::vector<bool> taken(rows->size());
  for (auto [index, row] : llvm::enumerate(*rows)) {
    if (taken[row])
      return refuse(op, "rows holds {0} twice, but must name each row once", row);
    taken[row] = true;
    body({index, int64_t(index) / tensor.getColumns() * width, row * width});
  }
  return llvm::Error::success();
}

template <class Op>
static Floats getWeightsOrOnes(Op op, const Frame &frame) {
  return op.getWeights() ? frame.getFloats(op.getWeights())
                         : Floats(frame.get(op.getRows()).getElements(), 1);
}

llvm::Error interpreter::evaluate(PermuteOp op, Frame &frame) {
  int64_t width = getColumns(op.getType());
  Floats tokens = frame.getFloats(op.getInput()), weights = getWeightsOrOnes(op, frame);
  Floats permuted(weights.size() * width);
  if (llvm::Error error = forEachChoice(op, width, frame, [&](Choice choice) {
        for (int64_t column = 0; column < width; ++column)
          permuted[choice.row + column] = tokens[choice.token + column] * weights[choice.index];
      }))
    return error;
  frame.setFloats(op, permuted);
  return llvm::Error::success();
}

llvm::Error interpreter::evaluate(UnpermuteOp op, Frame &frame) {
  int64_t width = getColumns(op.getType());
  Floats permuted = frame.getFloats(op.getInput()), weights = getWeightsOrOnes(op, frame);
  Doubles sums(getElementCount(frame.getShape(op)));
  if (llvm::Error error = forEachChoice(op, width, frame, [&](Choice choice) {
        for (int64_t column = 0; column < width; ++column)
          sums[choice.token + column] += permuted[choice.row + column] * weights[choice.index];
      }))
    return error;
  frame.setFloats(op, Floats(sums.begin(), sums.end()));
  return llvm::Error::success();
}

llvm::Error interpreter::evaluate(PermutedDotOp op, Frame &frame) {
  int64_t width = getColumns(op.getTokens().getType());
  Floats tokens = frame.getFloats(op.getTokens()), permuted = frame.getFloats(op.getPermuted());
  Doubles sums(getElementCount(frame.getShape(op)));
  if (llvm::Error error = forEachChoice(op, width, frame, [&](Choice choice) {
        for (int64_t column = 0; column < width; ++column)
          sums[choice.index] += tokens[choice.token + column] * permuted[choice.row + column];
      }))
    return error;
  frame.setFloats(op, Floats(sums.begin(), sums.end()));
  return llvm::Error::success();
}
