// The ops that take tokens to experts on other ranks.

#include "Frame.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;

using Integers = std::vector<int64_t>;

namespace {
/// The `sources` and `places` of te.select_rows.
struct Moves {
  Moves(const Frame &frame, Value sources, Value places)
      : sources(getElementCount(frame.getShape(sources)), -1),
        places(getElementCount(frame.getShape(places)), -1) {}

  void add(int64_t from, int64_t to, int64_t rows) {
    for (int64_t row : llvm::seq(rows)) {
      sources[to + row] = from + row;
      places[from + row] = to + row;
    }
  }

  Integers sources, places;
};
} // namespace

void interpreter::evaluate(PlanSendingOp op, Frame &frame) {
  Integers sizes = frame.get(op.getGroupSizes()).toIntegers(), kept;
  Extents buffer = frame.getShape(op.getSources());
  int64_t capacity = buffer[1], expertsPerRank = std::ssize(sizes) / buffer[0];
  Moves moves(frame, op.getSources(), op.getPlaces());
  int64_t row = 0, dropped = 0;
  for (int64_t rank : llvm::seq(buffer[0])) {
    int64_t filled = 0;
    for (int64_t size : ArrayRef(sizes).slice(rank * expertsPerRank, expertsPerRank)) {
      size = std::clamp<int64_t>(size, 0, std::ssize(moves.places) - row);
      kept.push_back(std::min(size, capacity - filled));
      moves.add(row, rank * capacity + filled, kept.back());
      filled += kept.back();
      dropped += size - kept.back();
      row += size;
    }
  }
  frame.setIntegers(op.getSources(), moves.sources);
  frame.setIntegers(op.getPlaces(), moves.places);
  frame.setIntegers(op.getKept(), kept);
  frame.setIntegers(op.getDropped(), dropped);
}

void interpreter::evaluate(PlanReceivingOp op, Frame &frame) {
  Integers counts = frame.get(op.getCounts()).toIntegers();
  Extents buffer = frame.getShape(op.getSources());
  int64_t capacity = buffer[1], experts = std::ssize(counts) / buffer[0], row = 0;
  Moves moves(frame, op.getSources(), op.getPlaces());
  Integers taken(buffer[0]), sizes(experts);
  for (int64_t expert : llvm::seq(experts)) {
    for (int64_t rank : llvm::seq(buffer[0])) {
      int64_t rows =
          std::clamp<int64_t>(counts[rank * experts + expert], 0, capacity - taken[rank]);
      moves.add(rank * capacity + taken[rank], row, rows);
      taken[rank] += rows;
      sizes[expert] += rows;
      row += rows;
    }
  }
  frame.setIntegers(op.getSources(), moves.sources);
  frame.setIntegers(op.getPlaces(), moves.places);
  frame.setIntegers(op.getGroupSizes(), sizes);
}

void interpreter::evaluate(SelectRowsOp op, Frame &frame) {
  Tensor input = frame.get(op.getInput());
  Integers sources = frame.get(op.getSources()).toIntegers();
  int64_t rowBytes = input.getColumns() * getByteWidth(input.getType());
  Bytes bytes(sources.size() * rowBytes);
  for (auto [row, source] : llvm::enumerate(sources))
    if (source >= 0 && source < input.getRows())
      llvm::copy(input.getBytes().slice(source * rowBytes, rowBytes), &bytes[row * rowBytes]);
  frame.set(op, {input.getType(), frame.getShape(op), std::move(bytes)});
}
