// Small passes over a list of indices.

#pragma once

#include "core/formats.cuh"

namespace te {

// te.check_indices with a limit. Threads that race here all write the same word.
template <int Threads, i32 Flag>
TE_DEVICE void check_indices(u32 cta, const i32 *indices, i32 *errors, i64 count, i64 limit) {
  const u32 position = cta * Threads + thread_index();
  if (position < count && (indices[position] < 0 || indices[position] >= limit))
    *errors |= Flag;
}

template <int Threads, i32 Flag>
TE_DEVICE void check_ascending(u32 cta, const i32 *indices, i32 *errors, i64 count) {
  const u32 position = cta * Threads + thread_index();
  if (position < count && indices[position] < (position > 0 ? indices[position - 1] : 0))
    *errors |= Flag;
}

// te.check_indices without a limit. There are as many indices as rows, so a bad or repeated index
// leaves some row unnamed. A CTA looks for that among `Span` rows, with a shared byte for each.
template <int Threads, i32 Flag, u32 Span>
TE_DEVICE void check_permutation(u32 cta, const i32 *rows, i32 *errors, i64 count) {
  const u32 first = cta * Span, own = count - first < Span ? u32(count - first) : Span;
  u8 *is_named = shared_memory();
  for (u32 row = thread_index(); row < own; row += Threads)
    is_named[row] = 0;
  sync_cta();
  for (i64 position = thread_index(); position < count; position += Threads)
    if (const u32 row = u32(rows[position]) - first; row < own)
      is_named[row] = 1;
  sync_cta();
  for (u32 row = thread_index(); row < own; row += Threads)
    if (!is_named[row])
      *errors |= Flag;
}

// Where `rows` is no permutation, entries stay unwritten; a gather confines what it finds there.
template <int Threads>
TE_DEVICE void invert_rows(u32 cta, const i32 *rows, i32 *sources, i64 count) {
  const u32 position = cta * Threads + thread_index();
  if (position < count && u32(rows[position]) < count)
    sources[rows[position]] = i32(position);
}

} // namespace te
