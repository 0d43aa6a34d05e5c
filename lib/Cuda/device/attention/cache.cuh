// The ops on a cache of keys and values.

#pragma once

#include "core/formats.cuh"

namespace te {

// te.append_rows. A thread moves `Width` columns. `View` lists where the first element of `rows`
// lies, and the elements from one row to the next. Without a `Flag`, `errors` may be any buffer.
template <int Threads, int Width, i64 Columns, class View, i32 Flag, class T>
TE_DEVICE void append_rows(u32 cta, T *cache, const T *rows, const i32 *starts, const i32 *counts,
                           void *errors, i64 batch, i64 length, i64 capacity) {
  const i64 element = (i64(cta) * Threads + thread_index()) * Width, row = element / Columns;
  if (row >= batch * length)
    return;
  const i64 sequence = row / length, token = row % length, column = element % Columns;
  const i64 start = starts[sequence], count = counts[sequence];
  if (count < 0 || count > length || start < 0 || start + count > capacity) {
    // Threads that race here all write the same word.
    if (Flag != 0 && token == 0 && column == 0)
      *static_cast<i32 *>(errors) |= Flag;
    return;
  }
  if (token >= count)
    return;
  T *target = cache + (sequence * capacity + start + token) * Columns + column;
  const T *source = rows + View::at(0) + row * View::at(1) + column;
  if constexpr (Width == 1)
    *target = *source;
  else
    *reinterpret_cast<Vector<T> *>(target) = *reinterpret_cast<const Vector<T> *>(source);
}

// te.token_positions.
template <int Threads>
TE_DEVICE void token_positions(u32 cta, const i32 *starts, const i32 *counts, i32 *positions,
                               i64 batch, i64 length) {
  const i64 row = i64(cta) * Threads + thread_index();
  if (row < batch * length)
    positions[row] =
        row % length < counts[row / length] ? i32(starts[row / length] + row % length) : 0;
}

} // namespace te
