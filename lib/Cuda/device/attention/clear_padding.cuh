#pragma once

#include "core/formats.cuh"

namespace te {

// te.clear_padding. A thread moves `Width` columns. `View` lists where the input's first element
// lies, and the elements from one row to the next.
template <int Threads, int Width, i64 Columns, class View, class T>
TE_DEVICE void clear_padding(u32 cta, const T *input, const i32 *lengths, T *result, i64 rows,
                             i64 length) {
  const i64 target = (i64(cta) * Threads + thread_index()) * Width;
  const i64 row = target / Columns;
  if (row >= rows)
    return;
  const bool is_token = row % length < lengths[row / length];
  const i64 offset = View::at(0) + row * View::at(1) + target % Columns;
  if constexpr (Width == 1)
    result[target] = is_token ? input[offset] : T{};
  else
    *reinterpret_cast<Vector<T> *>(result + target) =
        is_token ? *reinterpret_cast<const Vector<T> *>(input + offset) : Vector<T>{};
}

} // namespace te
