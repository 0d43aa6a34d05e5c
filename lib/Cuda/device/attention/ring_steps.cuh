// te.plan_ring_step and te.order_runs: where the runs of te.ring_attention lie.

#pragma once

#include "attention/sequences.cuh"

namespace te::attention {

// A stretch of rows that is cut into two runs for each rank. Rows count those of all ranks, unless
// they are called a rank's own.
template <int Ranks>
struct Runs {
  i32 begin, length;

  // The row after a rank's first run, or its second.
  TE_DEVICE i32 end_of(int rank, bool second) const {
    return begin + (second ? 2 * Ranks - rank : rank + 1) * length;
  }

  // How many of a rank's own rows lie before `row`.
  TE_DEVICE i32 count_before(int rank, i32 row) const {
    const auto within = [&](bool second) {
      return least(most(row - end_of(rank, second) + length, 0), length);
    };
    return begin / Ranks + within(false) + within(true);
  }

  // The rank's own rows among `rows`, of its first run, its second, or both.
  TE_DEVICE Range<i32> find_own(int rank, Range<i32> rows, bool first, bool second) const {
    const i32 low = count_before(rank, rows.begin), high = count_before(rank, rows.end);
    const i32 middle = least(most(begin / Ranks + length, low), high);
    return {first ? low : middle, second ? high : middle};
  }
};

// The queries or the keys of all ranks. Each has `Rows` for each index of the batch.
template <int Ranks, int Batch, int Rows, int Sequences, bool Packed, bool CutsBatch>
struct RingSide {
  static constexpr i32 kTotal = Ranks * Batch * Rows;
  const i32 *offsets;

  TE_DEVICE i32 end(int sequence) const {
    if (sequence < 0)
      return 0;
    return Packed ? least(most(offsets[sequence], 0), kTotal) : (sequence + 1) * Ranks * Rows;
  }

  TE_DEVICE Range<i32> room(int sequence) const {
    return {end(sequence - 1), most(end(sequence - 1), end(sequence))};
  }

  TE_DEVICE bool is_sound(int sequence) const {
    return !Packed || (offsets[sequence] == room(sequence).end &&
                       (CutsBatch || offsets[sequence] % (2 * Ranks) == 0));
  }

  TE_DEVICE Runs<Ranks> runs(int sequence) const {
    const Range<i32> rows = CutsBatch ? Range<i32>{0, kTotal} : room(sequence);
    return {rows.begin, rows.size() / (2 * Ranks)};
  }

  // The first sequence that `ends_later`, or else the last.
  template <class Predicate>
  static TE_DEVICE int find(Predicate ends_later) {
    int low = 0;
    TE_NO_UNROLL
    for (int high = Sequences - 1; low < high;) {
      const int middle = low + (high - low) / 2;
      if (ends_later(middle))
        high = middle;
      else
        low = middle + 1;
    }
    return low;
  }

  // The sequence of one of a rank's own rows.
  TE_DEVICE int find_own(int rank, i32 row) const {
    return find([&](int each) { return runs(each).count_before(rank, end(each)) > row; });
  }
};

} // namespace te::attention

namespace te {

// A thread takes a sequence, and a row of the queries.
template <int Threads, int Ranks, int Step, int Batch, int QueryRows, int KeyRows, int Sequences,
          bool Packed, bool HasLengths, bool Causal, bool Gathers, bool CutsBatch>
TE_DEVICE void plan_ring_step(u32 cta, const i32 *own_rank, const i32 *query_lengths,
                              const i32 *key_lengths, const i32 *query_offsets,
                              const i32 *key_offsets, i32 *query_ends, i32 *key_ends,
                              i32 *query_counts, i32 *key_counts, float *sees) {
  using namespace attention;
  const RingSide<Ranks, Batch, QueryRows, Sequences, Packed, CutsBatch> queries{query_offsets};
  const RingSide<Ranks, Batch, KeyRows, Sequences, Packed, CutsBatch> keys{key_offsets};
  const int rank = least(most(*own_rank, 0), Ranks - 1), owner = (rank + Step) % Ranks;

  const auto without_padding = [](Range<i32> room, const i32 *length) {
    if constexpr (HasLengths)
      room.end = room.begin + least(most(*length, 0), room.size());
    return room;
  };
  struct Meeting {
    Range<i32> asking, seen;
  };
  const auto meet = [&](int sequence) -> Meeting {
    const Runs<Ranks> runs = queries.runs(sequence);
    const Range<i32> asking = without_padding(queries.room(sequence), query_lengths + sequence);
    const Range<i32> seen = without_padding(keys.room(sequence), key_lengths + sequence);
    if constexpr (Causal && Gathers) {
      const Range<i32> own = runs.find_own(rank, asking, Step == 0, Step != 0);
      const i32 end = own.size() == 0 ? 0 : least(runs.end_of(rank, Step != 0), asking.end);
      return {own, {seen.begin, least(most(end, seen.begin), seen.end)}};
    } else {
      return {runs.find_own(rank, asking, !Causal || owner <= rank, true),
              Gathers ? seen
                      : keys.runs(sequence).find_own(owner, seen, true, !Causal || owner >= rank)};
    }
  };

  const i32 index = i32(cta * Threads + thread_index());
  if (index < Sequences) {
    const Meeting meeting = meet(index);
    const auto write = [&](Range<i32> rows, bool is_sound, i32 *ends, i32 *counts) {
      ends[2 * index] = is_sound ? rows.begin : -1;
      ends[2 * index + 1] = is_sound ? rows.end : -1;
      counts[2 * index] = 0;
      counts[2 * index + 1] = rows.size();
    };
    write(meeting.asking, queries.is_sound(index), query_ends, query_counts);
    write(meeting.seen, keys.is_sound(index), key_ends, key_counts);
  }
  if (index < Batch * QueryRows) {
    const Meeting meeting = meet(queries.find_own(rank, index));
    sees[index] = meeting.asking.contains(index) && meeting.seen.size() > 0 ? 1.0f : 0.0f;
  }
}

// A thread takes one element of each result.
template <int Threads, int Ranks, int Batch, int Rows, int Sequences, bool Packed>
TE_DEVICE void order_runs(u32 cta, const i32 *offsets, i32 *sources, i32 *places) {
  using namespace attention;
  const RingSide<Ranks, Batch, Rows, Sequences, Packed, false> keys{offsets};
  const i32 index = i32(cta * Threads + thread_index());
  if (index >= keys.kTotal)
    return;

  Runs<Ranks> runs = keys.runs(keys.find([&](int each) { return keys.end(each) > index; }));
  const i32 run = runs.length > 0 ? (index - runs.begin) / runs.length : -1;
  const int holder = run < Ranks ? run : 2 * Ranks - 1 - run;
  sources[index] = holder < 0 ? -1 : holder * Batch * Rows + runs.count_before(holder, index);

  const int rank = index / (Batch * Rows);
  const i32 own = index % (Batch * Rows);
  runs = keys.runs(keys.find_own(rank, own));
  const i32 place = own - runs.begin / Ranks;
  const bool second = place >= runs.length;
  places[index] = place >= 2 * runs.length
                      ? -1
                      : runs.end_of(rank, second) + place - (1 + second) * runs.length;
}

} // namespace te
