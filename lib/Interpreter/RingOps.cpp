// The ops that lay out the steps of te.ring_attention. They go row by row, as their kernels do not.

#include "Frame.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;

using Integers = std::vector<int64_t>;

namespace {
/// From `begin` up to `end`.
struct Rows {
  int64_t size() const { return end - begin; }

  int64_t begin, end;
};

/// A row of a rank: where it lies among those of all ranks, and in which of its two runs.
struct Token {
  int64_t row;
  bool isLate;
};

/// The queries or the keys of all ranks.
class Side {
public:
  /// Each rank has `rows` for each index of the batch. `offsets` and `lengths` may be null.
  Side(const Frame &frame, int64_t ranks, int64_t batch, int64_t rows, Value offsets, Value lengths,
       bool cutsBatch)
      : ranks(ranks), total(ranks * batch * rows) {
    Integers ends;
    for (int64_t index : llvm::seq(batch))
      ends.push_back((index + 1) * ranks * rows);
    int64_t begin = 0;
    for (int64_t end : offsets ? frame.get(offsets).toIntegers() : ends)
      rooms.push_back({std::exchange(begin, end), end});
    cut = cutsBatch ? std::vector<Rows>{{0, total}} : rooms;
    sequences = rooms;
    if (lengths)
      for (auto [real, length] : llvm::zip_equal(sequences, frame.get(lengths).toIntegers()))
        real.end = real.begin + std::max<int64_t>(std::min(length, real.size()), 0);
  }

  llvm::Error check(Operation *op) const {
    for (Rows room : rooms)
      if (room.size() < 0 || room.end > total)
        return refuse(op, "the offset {0} falls, or lies past the {1} rows of all ranks", room.end,
                      total);
    for (Rows whole : cut)
      if (whole.size() % (2 * ranks) != 0)
        return refuse(op, "a sequence has {0} rows, which {1} ranks cannot cut into two runs each",
                      whole.size(), ranks);
    return llvm::Error::success();
  }

  std::vector<Token> listTokens(int64_t rank) const {
    std::vector<Token> tokens;
    for (Rows whole : cut)
      for (int64_t row : llvm::seq(whole.begin, whole.end))
        if (int64_t run = (row - whole.begin) * 2 * ranks / whole.size();
            run == rank || run == 2 * ranks - 1 - rank)
          tokens.push_back({row, run != rank});
    return tokens;
  }

  int64_t ranks, total;
  /// With their padding, and without.
  std::vector<Rows> rooms, sequences;
  /// What is cut into runs.
  std::vector<Rows> cut;
};

enum class Runs : uint8_t { Both, First, Second };
} // namespace

/// Those of a rank's `tokens` that belong to `sequence` and to those runs.
static Rows findRows(ArrayRef<Token> tokens, Rows sequence, Runs runs) {
  auto countBefore = [&](int64_t row) -> int64_t {
    return llvm::partition_point(tokens, [&](Token token) { return token.row < row; }) -
           tokens.begin();
  };
  Rows rows{countBefore(sequence.begin), countBefore(sequence.end)};
  int64_t middle = rows.begin;
  while (middle < rows.end && !tokens[middle].isLate)
    ++middle;
  return {runs == Runs::Second ? middle : rows.begin, runs == Runs::First ? middle : rows.end};
}

llvm::Error interpreter::evaluate(PlanRingStepOp op, Frame &frame) {
  Extents shape = frame.getShape(op.getSees());
  auto ranks = int64_t(op.getSize()), step = int64_t(op.getStep());
  Side queries(frame, ranks, shape[0], shape[1], op.getQueryOffsets(), op.getQueryLengths(),
               op.getCutsBatch());
  Side keys(frame, ranks, shape[0], int64_t(op.getKeyRows()), op.getKeyOffsets(),
            op.getKeyLengths(), op.getCutsBatch());
  for (const Side *side : {&queries, &keys})
    if (llvm::Error error = side->check(op))
      return error;
  int64_t rank = frame.get(op.getRank()).toIntegers().front(), owner = (rank + step) % ranks;
  if (llvm::Error error = checkIndices(op, rank, ranks))
    return error;

  Runs ofQueries = Runs::Both, ofKeys = Runs::Both;
  if (op.getCausal() && op.getGathers())
    ofQueries = step == 0 ? Runs::First : Runs::Second;
  else if (op.getCausal() && owner < rank)
    ofKeys = Runs::First;
  else if (op.getCausal() && owner > rank)
    ofQueries = Runs::Second;

  std::vector<Token> own = queries.listTokens(rank), theirs = keys.listTokens(owner);
  Integers queryEnds, keyEnds, queryCounts, keyCounts;
  Floats sees(getElementCount(shape));
  for (auto [ofQuery, ofKey] : llvm::zip_equal(queries.sequences, keys.sequences)) {
    Rows asking = findRows(own, ofQuery, ofQueries);
    Rows seen = op.getGathers() ? ofKey : findRows(theirs, ofKey, ofKeys);
    if (op.getGathers() && op.getCausal())
      seen.end = asking.size() == 0 ? seen.begin
                                    : std::clamp(own[asking.end - 1].row + 1, seen.begin, seen.end);
    llvm::append_values(queryEnds, asking.begin, asking.end);
    llvm::append_values(keyEnds, seen.begin, seen.end);
    llvm::append_values(queryCounts, 0, asking.size());
    llvm::append_values(keyCounts, 0, seen.size());
    std::fill_n(sees.begin() + asking.begin, asking.size(), seen.size() > 0 ? 1 : 0);
  }
  frame.setIntegers(op.getQueryEnds(), queryEnds);
  frame.setIntegers(op.getKeyEnds(), keyEnds);
  frame.setIntegers(op.getQueryCounts(), queryCounts);
  frame.setIntegers(op.getKeyCounts(), keyCounts);
  frame.setFloats(op.getSees(), sees);
  return llvm::Error::success();
}

llvm::Error interpreter::evaluate(OrderRunsOp op, Frame &frame) {
  int64_t ranks = op.getSize();
  Side keys(frame, ranks, frame.getShape(op.getSources())[0], frame.getShape(op.getPlaces())[1],
            op.getOffsets(), /*lengths=*/nullptr, /*cutsBatch=*/false);
  if (llvm::Error error = keys.check(op))
    return error;
  Integers sources(keys.total, -1), places(keys.total, -1);
  for (int64_t rank : llvm::seq(ranks)) {
    int64_t gathered = rank * keys.total / ranks;
    for (Token token : keys.listTokens(rank)) {
      sources[token.row] = gathered;
      places[gathered++] = token.row;
    }
  }
  frame.setIntegers(op.getSources(), sources);
  frame.setIntegers(op.getPlaces(), places);
  return llvm::Error::success();
}

llvm::Error interpreter::evaluate(RingAttentionOp op, Frame &) {
  return refuse(op, "it must be decomposed before it can be interpreted; run te-decompose");
}
