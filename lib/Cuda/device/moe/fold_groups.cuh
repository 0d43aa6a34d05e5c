// Adds up the partial sums of each group, in a fixed order: one thread for each result.

#pragma once

#include "tile/groups.cuh"
#include "tile/reduce.cuh"

namespace te {

template <int Threads, int Count, int BandsPerTile, i64 Columns, i64 Offset, i64 GroupStride,
          class T>
TE_DEVICE void fold_groups(u32 cta, const float *partials, const i32 *table, T *sums) {
  constexpr int kBatch = 8;
  const i64 index = i64(cta) * Threads + thread_index();
  if (index >= Count * Columns)
    return;
  const Group group = TableGroups<Count>{table, 0}.group(int(index / Columns));
  const float *first = partials + i64(group.first_tile) * BandsPerTile * Columns + index % Columns;
  const int bands = group.tiles * BandsPerTile;
  float parts[kBatch] = {};
  TE_NO_UNROLL
  for (int band = 0; band < bands; band += kBatch) {
    TE_UNROLL
    for (int part = 0; part < kBatch; ++part)
      parts[part] += band + part < bands ? first[(band + part) * Columns] : 0.0f;
  }
  sums[Offset + index / Columns * GroupStride + index % Columns] =
      narrow<T>(sum_as_tree<kBatch>(parts));
}

} // namespace te
