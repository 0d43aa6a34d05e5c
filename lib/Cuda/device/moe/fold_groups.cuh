// Adds up the partial sums of each group, in a fixed order: one thread for each result.

#pragma once

#include "tile/groups.cuh"
#include "tile/reduce.cuh"

namespace te {

template <int Threads, int Count, int RowTilesPerGroupTile, i64 Columns, i64 Offset,
          i64 GroupStride, class T>
TE_DEVICE void fold_groups(u32 cta, const float *partials, const i32 *table, T *sums) {
  constexpr int kBatch = 8;
  const i64 index = i64(cta) * Threads + thread_index();
  if (index >= Count * Columns)
    return;
  const Group group = TableGroups<Count>{table, 0}.group(int(index / Columns));
  const float *first =
      partials + i64(group.first_tile) * RowTilesPerGroupTile * Columns + index % Columns;
  const int row_tiles = group.tiles * RowTilesPerGroupTile;
  float parts[kBatch] = {};
  TE_NO_UNROLL
  for (int row_tile = 0; row_tile < row_tiles; row_tile += kBatch) {
    TE_UNROLL
    for (int part = 0; part < kBatch; ++part)
      parts[part] += row_tile + part < row_tiles ? first[(row_tile + part) * Columns] : 0.0f;
  }
  sums[Offset + index / Columns * GroupStride + index % Columns] =
      narrow<T>(reduce_as_tree<Sum, kBatch>(parts));
}

} // namespace te
