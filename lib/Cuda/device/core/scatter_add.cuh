// te.scatter_add_rows, without atomic sums: each row of the table has one owner.

#pragma once

#include "core/formats.cuh"
#include "core/warp.cuh"

namespace te {

// A CTA owns `Rows` rows by `Threads * Width` columns. It first finds the range of indices that
// name each of its rows, and each warp then goes through that range in order. `View` lists where
// the first update lies, and the elements from one to the next. An index that names no row is
// passed over.
template <int Threads, int Rows, int Width, i64 TableRows, i64 Columns, class View, class T,
          class R>
TE_DEVICE void scatter_add_rows(u32 cta, const T *updates, const i32 *indices, R *table,
                                i64 count) {
  constexpr u32 kAcross = (Columns - 1) / (Threads * Width) + 1;
  const u32 first_row = cta / kAcross * Rows;
  const int thread = thread_index();
  const i64 column = (i64(cta % kAcross) * Threads + thread) * Width;

  // Both grow from zero: how far from the end a range begins, and where it ends.
  u32 *from_end = reinterpret_cast<u32 *>(shared_memory()), *ends = from_end + Rows;
  if (thread < 2 * Rows)
    from_end[thread] = 0;
  sync_cta();
  for (i64 position = thread; position < count; position += Threads) {
    if (const u32 row = u32(indices[position]) - first_row; row < Rows) {
      atomic_max(from_end + row, u32(count - position));
      atomic_max(ends + row, u32(position + 1));
    }
  }
  sync_cta();

  for (u32 row = 0; row < Rows && first_row + row < TableRows; ++row) {
    float sums[Width] = {};
    for (i64 base = count - from_end[row]; base < ends[row]; base += kWarp) {
      const i64 own = base + thread % kWarp;
      u32 matches = ballot(own < count && u32(indices[own]) == first_row + row);
      for (; matches != 0 && column < Columns; matches &= matches - 1) {
        const i64 position = base + count_bits(~matches & (matches - 1));
        const T *source = updates + View::at(0) + position * View::at(1) + column;
        if constexpr (Width == 1) {
          sums[0] += widen(*source);
        } else {
          const auto loaded = *reinterpret_cast<const Vector<T> *>(source);
          TE_UNROLL
          for (int element = 0; element < Width; ++element)
            sums[element] += loaded.widened(element);
        }
      }
    }
    if (column >= Columns)
      continue;
    R *target = table + (first_row + row) * Columns + column;
    if constexpr (Width == 1)
      *target = narrow<R>(sums[0]);
    else
      *reinterpret_cast<Vector<R> *>(target) = Vector<R>::narrowed(sums);
  }
}

} // namespace te
