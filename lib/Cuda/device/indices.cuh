// Small passes over a matrix of indices, one thread to each. `Place` lists where its first element
// lies, and the elements from one row to the next.

#pragma once

#include "formats.cuh"

namespace te {

template <i64 Columns, class Place>
TE_DEVICE i32 index_at(const i32 *indices, u32 position) {
  return indices[Place::at(0) + position / u32(Columns) * Place::at(1) + position % u32(Columns)];
}

// te.check_indices. Threads that race here all write the same word.
template <int Threads, i64 Columns, class Place, i32 Flag>
TE_DEVICE void check_indices(u32 block, const i32 *indices, i32 *errors, i64 count, i64 limit) {
  const u32 position = block * Threads + thread_index();
  if (position >= count)
    return;
  if (const i32 index = index_at<Columns, Place>(indices, position); index < 0 || index >= limit)
    *errors |= Flag;
}

// Where `rows` is no permutation, entries stay unwritten; a gather confines what it finds there.
template <int Threads, i64 Columns, class Place>
TE_DEVICE void invert_rows(u32 block, const i32 *rows, i32 *sources, i64 count) {
  const u32 position = block * Threads + thread_index();
  if (position >= count)
    return;
  if (const u32 row = index_at<Columns, Place>(rows, position); row < count)
    sources[row] = i32(position);
}

} // namespace te
