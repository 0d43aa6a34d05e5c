// Which tiles the region `mask` hides wholly, and which in part.
//
// A kernel before attention evaluates the region once for each pair, and leaves a summary of each
// cell of 64 queries and 64 keys. Cells are counted from the ends of a sequence, as tiles are.

#pragma once

#include "attention/scores.cuh"
#include "core/warp.cuh"

namespace te {
namespace attention {

// Of the pairs that the config lets see each other.
struct alignas(2) Cell {
  bool has_seen, has_hidden;
};

// [slots of queries, heads or 1, cells of the longest possible sequence of keys].
template <class Config>
struct BlockMask {
  static constexpr int kRows = 64, kHeads = Config::kMaskHeads;
  Cell *cells;
  const Sequences<Config> &sequences;

  static TE_DEVICE BlockMask of(const void *buffer, const Sequences<Config> &sequences) {
    return {static_cast<Cell *>(const_cast<void *>(buffer)), sequences};
  }

  TE_DEVICE int width() const {
    return (sequences.keys.length * (Config::kPacked ? sequences.keys.batch : 1) + kRows - 1) /
           kRows;
  }

  // Of a tile that ends at `query_end` and `key_end`, where cells end.
  template <int Queries, int Keys>
  TE_DEVICE Cell summarize(const Sequence<Config> &sequence, int head, int query_end,
                           int key_end) const {
    const int slot = sequences.queries.template first_slot<kRows>(sequence.index) +
                     (sequence.queries.length - query_end) / kRows;
    const int first = (sequence.keys.length - key_end) / kRows;
    Cell all = {};
    TE_UNROLL
    for (int row = 0; row < Queries / kRows; ++row) {
      TE_UNROLL
      for (int column = 0; column < Keys / kRows; ++column) {
        if (query_end <= row * kRows || key_end <= column * kRows)
          continue;
        const Cell cell =
            cells[(i64(slot + row) * kHeads + head % kHeads) * width() + first + column];
        all = {all.has_seen || cell.has_seen, all.has_hidden || cell.has_hidden};
      }
    }
    return all;
  }
};

// Goes through the steps of a tile that are not wholly hidden. All lanes of a warp do so together,
// and look 32 steps ahead. `summarize` gives the cell of a step.
template <class Config, class Summarize>
class SeenSteps {
public:
  TE_DEVICE SeenSteps(const BlockMask<Config> &, int count, Summarize summarize)
      : count(count), summarize(summarize) {}

  // The first from `step` on, which is at least the count if there is none.
  TE_DEVICE int from(int step) {
    if constexpr (Config::kMasks) {
      for (; step < count; step = (step | (kWarp - 1)) + 1) {
        if (step >= known) {
          known = (step | (kWarp - 1)) + 1;
          const int own = known - kWarp + lane_index();
          const Cell cell = own < count ? summarize(own) : Cell{};
          seen = ballot(cell.has_seen);
          partial = ballot(cell.has_hidden);
        }
        if (const u32 rest = seen >> step % kWarp)
          return step + int(count_bits(~rest & (rest - 1)));
      }
    }
    return step;
  }

  // Whether the step that was found last has hidden pairs.
  TE_DEVICE bool is_partial(int step) const {
    return Config::kMasks && partial >> step % kWarp & 1;
  }

private:
  int count, known = 0;
  u32 seen = 0, partial = 0;
  Summarize summarize;
};

} // namespace attention

// A warp fills one cell. Any buffer may stand in for an operand that the attention lacks.
template <class Config, class Variations, int Threads, class... Captured>
TE_DEVICE void summarize_mask(u32 cta, const void *query_offsets, const void *key_offsets,
                              const void *query_lengths, const void *key_lengths, boolean *cells,
                              i64 batch, i64 query_length, i64 key_length, i64 offset_count,
                              const Captured *...captures) {
  using namespace attention;
  using Table = BlockMask<Config>;
  const Sequences<Config> sequences(query_offsets, key_offsets, query_lengths, key_lengths, batch,
                                    query_length, key_length, offset_count);
  const Regions<Config, Variations, Captured...> regions(sequences, captures...);
  const Table table = Table::of(cells, sequences);
  const i64 index = (i64(cta) * Threads + thread_index()) / kWarp, line = index / table.width();
  const int head = int(line % Table::kHeads), slot = int(line / Table::kHeads);
  const Side<Config> &side = sequences.queries;
  if (slot >= side.template count_slots<Table::kRows>())
    return;
  const Sequence<Config> sequence = sequences.at(side.template owner_of<Table::kRows>(slot));
  const int query_end =
      sequence.queries.length -
      (slot - side.template first_slot<Table::kRows>(sequence.index)) * Table::kRows;
  const int first_key = sequence.keys.length - (int(index % table.width()) + 1) * Table::kRows;
  const Range<int> seeing = sequence.queries_of(first_key, Table::kRows);

  bool has_seen = false, has_hidden = false;
  for (int query = most(query_end - Table::kRows, seeing.begin);
       query < least(query_end, seeing.end); ++query) {
    TE_UNROLL
    for (int part = 0; part < Table::kRows; part += kWarp) {
      const int key = first_key + part + lane_index();
      const bool counts = sequence.keys_of(query, 1).contains(key);
      const bool sees = regions.sees(sequence.pair(head, query, key));
      has_seen |= counts && sees;
      has_hidden |= counts && !sees;
    }
  }
  const Cell cell{ballot(has_seen) != 0, ballot(has_hidden) != 0};
  if (lane_index() == 0)
    table.cells[index] = cell;
}

} // namespace te
