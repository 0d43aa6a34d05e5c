// The ops that take tokens to experts on other ranks, and te.split_seed.

#pragma once

#include "core/formats.cuh"

namespace te {
namespace dispatch {

constexpr int kThreads = 256;

TE_DEVICE i64 index_of_thread(u32 cta) { return i64(cta) * kThreads + thread_index(); }

TE_DEVICE i64 clamp_count(i64 count, i64 room) {
  return count < 0 ? 0 : count < room ? count : room;
}

// One thread's element of `sources` and of `places`. Each thread walks all the runs of rows, which
// are few, so that none waits for another.
struct Moves {
  TE_DEVICE void add(i64 from, i64 to, i64 rows) {
    if (index >= to && index < to + rows)
      source = i32(from + index - to);
    if (index >= from && index < from + rows)
      place = i32(to + index - from);
  }

  i64 index;
  i32 source = -1, place = -1;
};

} // namespace dispatch

// te.plan_sending.
template <int Ranks, int Experts, i64 Capacity, i64 Rows>
TE_DEVICE void plan_sending(u32 cta, const i32 *sizes, i32 *sources, i32 *places, i32 *kept,
                            i64 *dropped) {
  using namespace dispatch;
  Moves moves{index_of_thread(cta)};
  i64 row = 0, filled = 0, lost = 0;
  for (int expert = 0; expert < Experts; ++expert) {
    if (expert % (Experts / Ranks) == 0)
      filled = 0;
    const i64 size = clamp_count(sizes[expert], Rows - row);
    const i64 fitting = clamp_count(size, Capacity - filled);
    moves.add(row, expert / (Experts / Ranks) * Capacity + filled, fitting);
    if (moves.index == expert)
      kept[expert] = i32(fitting);
    filled += fitting;
    lost += size - fitting;
    row += size;
  }
  if (moves.index < Ranks * Capacity)
    sources[moves.index] = moves.source;
  if (moves.index < Rows)
    places[moves.index] = moves.place;
  if (moves.index == 0)
    *dropped = lost;
}

// te.plan_receiving. `Experts` are those of one rank. Shared memory holds where each rank's rows
// for each expert end in its room.
template <int Ranks, int Experts, i64 Capacity>
TE_DEVICE void plan_receiving(u32 cta, const i32 *counts, i32 *sources, i32 *places, i32 *sizes) {
  using namespace dispatch;
  i32 *ends = reinterpret_cast<i32 *>(shared_memory());
  for (int rank = thread_index(); rank < Ranks; rank += kThreads) {
    i64 end = 0;
    for (int entry = rank * Experts; entry < (rank + 1) * Experts; ++entry) {
      end += clamp_count(counts[entry], Capacity - end);
      ends[entry] = i32(end);
    }
  }
  sync_cta();

  Moves moves{index_of_thread(cta)};
  i64 row = 0;
  for (int expert = 0; expert < Experts; ++expert) {
    const i64 first = row;
    for (int rank = 0; rank < Ranks; ++rank) {
      const int entry = rank * Experts + expert;
      const i64 begin = expert == 0 ? 0 : ends[entry - 1];
      moves.add(rank * Capacity + begin, row, ends[entry] - begin);
      row += ends[entry] - begin;
    }
    if (moves.index == expert)
      sizes[expert] = i32(row - first);
  }
  if (moves.index < Ranks * Capacity) {
    sources[moves.index] = moves.source;
    places[moves.index] = moves.place;
  }
}

// te.select_rows. A thread moves `Width` columns. `View` lists where the input's first element
// lies, and the elements from one row to the next.
template <int Width, i64 Columns, class View, class T>
TE_DEVICE void select_rows(u32 cta, const T *input, const i32 *sources, T *result, i64 input_rows,
                           i64 rows) {
  const i64 target = dispatch::index_of_thread(cta) * Width;
  if (target >= rows * Columns)
    return;
  const i64 source = sources[target / Columns];
  const bool exists = source >= 0 && source < input_rows;
  const i64 offset = View::at(0) + source * View::at(1) + target % Columns;
  if constexpr (Width == 1)
    result[target] = exists ? input[offset] : T{};
  else
    *reinterpret_cast<Vector<T> *>(result + target) =
        exists ? *reinterpret_cast<const Vector<T> *>(input + offset) : Vector<T>{};
}

// te.split_seed.
template <int Seeds>
TE_DEVICE void split_seed(u32 cta, const i64 *seed, i64 *seeds) {
  const i64 index = dispatch::index_of_thread(cta);
  if (index >= Seeds)
    return;
  seeds[2 * index] = i64(u64(seed[0]) * 0xD1B54A32D192ED03ULL + u64(index) + 1);
  seeds[2 * index + 1] = seed[1];
}

} // namespace te
