#include "QuantizedAttention.h"
#include "ScalarBody.h"
#include "dialects/te/Attention.h"
#include "te/Interpreter/Matrix.h"
#include "te/Interpreter/Parallel.h"
#include "te/Interpreter/Random.h"

#include <bit>
#include <numeric>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;

namespace {

struct Interval {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
};

/// The queries or the keys of a sequence: `length` tokens from row `first` on.
struct Span {
  int64_t first;
  int64_t length;
};

struct Sequence {
  int64_t index;
  Span queries;
  Span keys;
};

/// A [batch, length, heads * size] tensor.
struct Heads {
  Heads(ArrayRef<int64_t> shape, int64_t heads, Floats values)
      : values(std::move(values)), length(shape[1]), pitch(shape[2]), size(pitch / heads) {}
  Heads(const Tensor &tensor, int64_t heads) : Heads(tensor.getShape(), heads, tensor.toFloats()) {}
  Heads(ArrayRef<int64_t> shape, int64_t heads)
      : Heads(shape, heads, Floats(getElementCount(shape))) {}

  int64_t locate(int64_t row, int64_t head) const { return row * pitch + head * size; }
  float *at(int64_t row, int64_t head) { return values.data() + locate(row, head); }

  HeadRows getRows(Span tokens, int64_t head) {
    return {at(tokens.first, head), tokens.length, pitch, size};
  }

  bool isFinite(Span tokens, int64_t head) const {
    for (int64_t row = tokens.first; row < tokens.first + tokens.length; ++row)
      if (!llvm::all_of(ArrayRef(values).slice(locate(row, head), size),
                        [](float value) { return std::isfinite(value); }))
        return false;
    return true;
  }

  Floats values;
  int64_t length;
  int64_t pitch;
  int64_t size;
};

/// Some queries of one head, and all the keys that they see.
struct Tile {
  Sequence sequence;
  int64_t head;
  int64_t kvHead;
  Interval queries;
  Interval keys;

  float *atQueries(Heads &tensor) const {
    return tensor.at(sequence.queries.first + queries.begin, head);
  }
  float *atKeys(Heads &tensor) const { return tensor.at(sequence.keys.first + keys.begin, kvHead); }

  /// The sequence, the head, the query and the key of an element of a [queries, keys] matrix.
  std::array<int64_t, 4> locate(int64_t index) const {
    return {sequence.index, head, queries.begin + index / keys.size(),
            keys.begin + index % keys.size()};
  }

  /// The [queries, keys] matrix of the dot products of `perQuery` and `perKey`.
  Floats correlate(Heads &perQuery, Heads &perKey) const {
    Floats matrix(queries.size() * keys.size());
    addProduct({queries.size(), keys.size(), perQuery.size}, {atQueries(perQuery), perQuery.pitch},
               {atKeys(perKey), perKey.pitch}, matrix.data(), keys.size());
    return matrix;
  }

  /// perQuery += matrix * perKey.
  void sumOverKeys(const Floats &matrix, Heads &perKey, Heads &perQuery) const {
    addProduct({queries.size(), perKey.size, keys.size()}, {matrix.data(), keys.size()},
               {atKeys(perKey), perKey.pitch, true}, atQueries(perQuery), perQuery.pitch);
  }

  /// perKey += transpose(matrix) * perQuery.
  void sumOverQueries(const Floats &matrix, Heads &perQuery, Heads &perKey) const {
    addProduct({keys.size(), perQuery.size, queries.size()}, {matrix.data(), keys.size(), true},
               {atQueries(perQuery), perQuery.pitch, true}, atKeys(perKey), perKey.pitch);
  }
};

/// One query's row of a tile's matrices.
struct Row {
  /// Among the rows of the whole batch.
  int64_t row;
  /// Its index in [batch, heads, query length].
  int64_t index;
  /// Where it starts in the matrices.
  int64_t first;
  /// The elements of the matrices that belong to keys it sees.
  Interval visible;
};

/// A tensor that broadcasts to [batch, heads, queries, keys].
struct Capture {
  int64_t locate(std::array<int64_t, 4> place) const {
    int64_t index = 0;
    for (auto [size, own] : llvm::zip_equal(shape, place))
      index = index * size + (size > 1 ? own : 0);
    return index;
  }

  Words words;
  SmallVector<int64_t> shape;
};

/// A tile's scores as the softmax takes them.
struct Scores {
  Floats values;
  /// By the scaled products, and then by each trained capture. Empty without a region.
  SmallVector<Floats> derivatives;
};

/// What the forward and the backward pass share.
class Attention {
public:
  template <class Op>
  Attention(Op op, const Frame &frame)
      : config(op.getConfig()), query(frame.get(op.getQuery()), config.getHeads()),
        key(frame.get(op.getKey()), config.getKvHeads()),
        value(frame.get(op.getValue()), config.getKvHeads()), scale(config.getScaleFor(query.size)),
        scoreBody(op.getScoreBody()), maskBody(op.getMaskBody()) {
    for (auto [queries, keys] : llvm::zip_equal(
             readSpans(frame, op.getQuery(), op.getQueryOffsets(), op.getQueryLengths()),
             readSpans(frame, op.getKey(), op.getKeyOffsets(), op.getKeyLengths())))
      sequences.push_back({std::ssize(sequences), queries, keys});
    if (op.getQuantized())
      roundOperands();
    for (Value capture : op.getCaptures())
      captures.push_back({toWords(frame.get(capture)), llvm::to_vector(frame.getShape(capture))});
    if (config.getDropoutRate() > 0) {
      std::vector<int64_t> seed = frame.get(op.getSeed()).toIntegers();
      dropout.emplace(config.getDropoutRate(), seed[0], seed[1], /*stream=*/0);
    }
  }

  /// Tiles that share their keys are visited in order, on one thread, and so are all tiles unless
  /// `inParallel`. `grad` is null in forward.
  void forEachTile(const Heads *grad, bool inParallel,
                   function_ref<void(const Tile &)> visit) const {
    constexpr int64_t kTileQueries = 128;
    int64_t kvHeads = config.getKvHeads();
    int64_t group = config.getHeads() / kvHeads;
    auto runTask = [&](int64_t task) {
      const Sequence &sequence = sequences[task / kvHeads];
      int64_t kvHead = task % kvHeads;
      int64_t length = sequence.queries.length;
      bool hasFiniteKeys =
          key.isFinite(sequence.keys, kvHead) && value.isFinite(sequence.keys, kvHead);
      for (int64_t head = kvHead * group; head < (kvHead + 1) * group; ++head) {
        // A tile weights what is masked by zero, which hides no NaN. One query has no such keys.
        bool isFinite = hasFiniteKeys && query.isFinite(sequence.queries, head) &&
                        (!grad || grad->isFinite(sequence.queries, head));
        int64_t step = isFinite ? kTileQueries : 1;
        for (int64_t first = 0; first < length; first += step) {
          Interval queries{first, std::min(length, first + step)};
          Interval keys{getVisibleKeys(sequence, first).begin,
                        getVisibleKeys(sequence, queries.end - 1).end};
          if (keys.size() > 0)
            visit({sequence, head, kvHead, queries, keys});
        }
      }
    };
    int64_t tasks = std::ssize(sequences) * kvHeads;
    if (inParallel)
      forEachIndex(tasks, group * query.length * key.length, runTask);
    else
      llvm::for_each(llvm::seq(tasks), runTask);
  }

  SmallVector<Row> getRows(const Tile &tile) const {
    SmallVector<Row> rows;
    for (int64_t token = tile.queries.begin; token < tile.queries.end; ++token) {
      int64_t first = (token - tile.queries.begin) * tile.keys.size();
      Interval keys = getVisibleKeys(tile.sequence, token);
      int64_t origin = first - tile.keys.begin;
      int64_t row = tile.sequence.queries.first + token;
      rows.push_back(
          {row,
           (row / query.length * config.getHeads() + tile.head) * query.length + row % query.length,
           first,
           {origin + keys.begin, origin + keys.end}});
    }
    return rows;
  }

  Scores computeScores(const Tile &tile) {
    Scores scores{tile.correlate(query, key)};
    for (float &score : scores.values)
      score *= scale;
    if (!scoreBody && !maskBody)
      return scores;
    int64_t count = std::ssize(scores.values);
    SmallVector<Words> arguments(kFirstCaptureArgument + captures.size());
    for (int64_t index : llvm::seq(count)) {
      std::array<int64_t, 4> place = tile.locate(index);
      arguments[0].push_back(std::bit_cast<uint32_t>(scores.values[index]));
      arguments[1].push_back(place[2] + getShift(tile.sequence));
      arguments[2].push_back(place[3]);
      for (auto [capture, words] :
           llvm::zip_equal(captures, llvm::drop_begin(arguments, kFirstCaptureArgument)))
        words.push_back(capture.words[capture.locate(place)]);
    }
    if (scoreBody) {
      for (auto [index, words] : llvm::enumerate(runBody(*scoreBody, arguments, count))) {
        Floats &floats = index == 0 ? scores.values : scores.derivatives.emplace_back(count);
        llvm::transform(words, floats.begin(), std::bit_cast<float, uint32_t>);
      }
      for (float &score : scores.values)
        score = score < -0x1p19f ? -INFINITY : score;
    }
    if (maskBody) {
      arguments.erase(arguments.begin());
      Words seen = runBody(*maskBody, std::move(arguments), count).front();
      for (int64_t index : llvm::seq(count))
        if (!seen[index]) {
          scores.values[index] = -INFINITY;
          for (Floats &derivatives : scores.derivatives)
            derivatives[index] = 0;
        }
    }
    return scores;
  }

  void applyDropout(const Tile &tile, const Row &row, Floats &matrix) const {
    if (dropout)
      dropout->apply(row.index, tile.keys.begin, &matrix[row.first], tile.keys.size());
  }

  AttentionConfigAttr config;
  Heads query;
  Heads key;
  Heads value;
  float scale;
  std::vector<Capture> captures;

private:
  static std::vector<Span> readSpans(const Frame &frame, Value tokens, Value offsets,
                                     Value lengths) {
    auto shape = frame.getShape(tokens);
    std::vector<Span> spans;
    if (offsets) {
      int64_t first = 0;
      for (int64_t offset : frame.get(offsets).toIntegers()) {
        int64_t end = std::clamp(offset, first, shape[0] * shape[1]);
        spans.push_back({first, end - first});
        first = end;
      }
    } else {
      for (int64_t sequence : llvm::seq(shape[0]))
        spans.push_back({sequence * shape[1], shape[1]});
    }
    if (lengths)
      for (auto [span, length] : llvm::zip_equal(spans, frame.get(lengths).toIntegers()))
        span.length = std::clamp<int64_t>(length, 0, span.length);
    return spans;
  }

  void roundOperands() {
    for (const Sequence &sequence : sequences) {
      for (int64_t head : llvm::seq(config.getHeads()))
        roundQueries(query.getRows(sequence.queries, head));
      for (int64_t head : llvm::seq(config.getKvHeads())) {
        roundKeys(key.getRows(sequence.keys, head));
        roundValues(value.getRows(sequence.keys, head));
      }
    }
  }

  /// The key on the diagonal of the first query.
  int64_t getShift(const Sequence &sequence) const {
    return config.getBottomRight() ? sequence.keys.length - sequence.queries.length : 0;
  }

  /// Neither end falls as `token` grows.
  Interval getVisibleKeys(const Sequence &sequence, int64_t token) const {
    int64_t length = sequence.keys.length;
    int64_t centre = token + getShift(sequence);
    int64_t left = config.getWindowLeft();
    int64_t right = config.getRightReach();
    int64_t begin = left < 0 || left >= centre ? 0 : std::min(centre - left, length);
    int64_t end = right < 0 || right >= length - centre ? length : centre + right + 1;
    return {begin, std::max(begin, end)};
  }

  Block *scoreBody, *maskBody;
  std::vector<Sequence> sequences;
  std::optional<Dropout> dropout;
};

} // namespace

/// Writes the probabilities of a row and returns its log-sum-exp, or zeros if it sees no key.
static float softmax(const Floats &scores, Interval visible, Floats &probabilities) {
  float largest = std::numeric_limits<float>::lowest();
  for (int64_t i = visible.begin; i < visible.end; ++i)
    largest = std::max(largest, scores[i]);
  double sum = 0;
  for (int64_t i = visible.begin; i < visible.end; ++i)
    sum += probabilities[i] = std::exp(scores[i] - largest);
  if (sum == 0)
    return 0;
  for (int64_t i = visible.begin; i < visible.end; ++i)
    probabilities[i] /= float(sum);
  return largest + std::log(float(sum));
}

void interpreter::evaluate(AttentionOp op, Frame &frame) {
  Attention attention(op, frame);
  Heads output(frame.getShape(op.getOutput()), attention.config.getHeads());
  Floats logSumExp(getElementCount(frame.getShape(op.getLogSumExp())));
  attention.forEachTile(/*grad=*/nullptr, /*inParallel=*/true, [&](const Tile &tile) {
    Floats scores = attention.computeScores(tile).values;
    Floats probabilities(scores.size());
    for (const Row &row : attention.getRows(tile)) {
      logSumExp[row.index] = softmax(scores, row.visible, probabilities);
      if (op.getQuantized())
        logSumExp[row.index] +=
            roundProbabilities({&probabilities[row.first], size_t(tile.keys.size())},
                               tile.sequence.keys.length - tile.keys.end);
      attention.applyDropout(tile, row, probabilities);
    }
    tile.sumOverKeys(probabilities, attention.value, output);
  });
  frame.setFloats(op.getOutput(), output.values);
  frame.setFloats(op.getLogSumExp(), logSumExp);
}

void interpreter::evaluate(AttentionGradOp op, Frame &frame) {
  Attention attention(op, frame);
  int64_t heads = attention.config.getHeads();
  int64_t kvHeads = attention.config.getKvHeads();
  if (op.getQuantized())
    for (Heads *operand : {&attention.query, &attention.key, &attention.value})
      roundTo(frame.get(op.getQuery()).getType(), operand->values);
  Heads grad(frame.get(op.getGrad()), heads);
  Heads output(frame.get(op.getOutput()), heads);
  Floats logSumExp = frame.getFloats(op.getLogSumExp());
  Floats logSumExpGrad = op.getLogSumExpGrad() ? frame.getFloats(op.getLogSumExpGrad()) : Floats();
  Heads queryGrad(frame.getShape(op.getQueryGrad()), heads);
  Heads keyGrad(frame.getShape(op.getKeyGrad()), kvHeads);
  Heads valueGrad(frame.getShape(op.getValueGrad()), kvHeads);
  ArrayRef<int64_t> trained = op.getTrained();
  auto captureGrads = llvm::map_to_vector(trained, [&](int64_t capture) {
    return std::vector<double>(attention.captures[capture].words.size());
  });
  attention.forEachTile(&grad, /*inParallel=*/trained.empty(), [&](const Tile &tile) {
    auto [scores, derivatives] = attention.computeScores(tile);
    Floats probabilityGrads = tile.correlate(grad, attention.value);
    Floats probabilities(scores.size());
    Floats scoreGrads(scores.size());
    for (const Row &row : attention.getRows(tile)) {
      // The mean of the row's probability gradients, weighted by its probabilities.
      const float *gradRow = grad.at(row.row, tile.head);
      auto mean = float(
          std::inner_product(gradRow, gradRow + grad.size, output.at(row.row, tile.head), 0.0));
      if (op.getLogSumExpGrad())
        mean -= logSumExpGrad[row.index];
      attention.applyDropout(tile, row, probabilityGrads);
      for (int64_t i = row.visible.begin; i < row.visible.end; ++i) {
        probabilities[i] = std::exp(scores[i] - logSumExp[row.index]);
        float newScoreGrad = probabilities[i] * (probabilityGrads[i] - mean);
        scoreGrads[i] = newScoreGrad * attention.scale;
        if (!derivatives.empty())
          scoreGrads[i] *= derivatives.front()[i];
        for (auto [index, capture] : llvm::enumerate(trained))
          captureGrads[index][attention.captures[capture].locate(tile.locate(i))] +=
              newScoreGrad * derivatives[1 + index][i];
      }
      attention.applyDropout(tile, row, probabilities);
    }
    tile.sumOverKeys(scoreGrads, attention.key, queryGrad);
    tile.sumOverQueries(scoreGrads, attention.query, keyGrad);
    tile.sumOverQueries(probabilities, grad, valueGrad);
  });
  frame.setFloats(op.getQueryGrad(), queryGrad.values);
  frame.setFloats(op.getKeyGrad(), keyGrad.values);
  frame.setFloats(op.getValueGrad(), valueGrad.values);
  for (auto [result, sums] : llvm::zip_equal(op.getCaptureGrads(), captureGrads))
    frame.setFloats(result, Floats(sums.begin(), sums.end()));
}

void interpreter::evaluate(ClearPaddingOp op, Frame &frame) {
  Heads tokens(frame.get(op.getInput()), /*heads=*/1);
  std::vector<int64_t> lengths = frame.get(op.getLengths()).toIntegers();
  for (int64_t sequence : llvm::seq(std::ssize(lengths)))
    std::fill(tokens.at(sequence * tokens.length +
                            std::clamp<int64_t>(lengths[sequence], 0, tokens.length),
                        0),
              tokens.at((sequence + 1) * tokens.length, 0), 0.0f);
  frame.setFloats(op, tokens.values);
}

llvm::Error interpreter::evaluate(AppendRowsOp op, Frame &frame) {
  Heads cache(frame.get(op.getCache()), /*heads=*/1), rows(frame.get(op.getRows()), /*heads=*/1);
  std::vector<int64_t> starts = frame.get(op.getStarts()).toIntegers();
  std::vector<int64_t> counts = frame.get(op.getCounts()).toIntegers();
  for (int64_t sequence : llvm::seq(std::ssize(starts))) {
    int64_t start = starts[sequence], count = counts[sequence];
    if (count < 0 || count > rows.length)
      return llvm::createStringError("sequence " + Twine(sequence) + " has " + Twine(count) +
                                     " new tokens, but must have from 0 to " + Twine(rows.length));
    if (start < 0 || start + count > cache.length)
      return llvm::createStringError("the cache has room for " + Twine(cache.length) +
                                     " tokens, but sequence " + Twine(sequence) + " has " +
                                     Twine(start) + " and adds " + Twine(count));
    std::copy_n(rows.at(sequence * rows.length, 0), count * rows.pitch,
                cache.at(sequence * cache.length + start, 0));
  }
  frame.setFloats(op.getNewCache(), cache.values);
  if (op.getErrors())
    frame.set(op.getNewErrors(), frame.get(op.getErrors()));
  return llvm::Error::success();
}

void interpreter::evaluate(TokenPositionsOp op, Frame &frame) {
  auto shape = frame.getShape(op);
  std::vector<int64_t> positions;
  for (auto [start, count] : llvm::zip_equal(frame.get(op.getStarts()).toIntegers(),
                                             frame.get(op.getCounts()).toIntegers()))
    for (int64_t token : llvm::seq(shape[1]))
      positions.push_back(token < count ? int32_t(start + token) : 0);
  frame.set(op, Tensor::fromIntegers(DataType::I32, shape, positions));
}
