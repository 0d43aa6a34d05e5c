// te.group_table: one warp for each group and the gap before it, and one for what follows the last.

#pragma once

#include "tile/groups.cuh"

namespace te {

// What the groups before some group add up to. The gaps are those before each of them.
struct GroupSums {
  i64 rows;
  int tiles, gap_tiles;
  bool is_sound;
};

template <int Count, bool HasOffsets>
struct GroupList {
  const i32 *sizes, *offsets;
  i64 rows;

  // These two need offsets.
  TE_DEVICE i64 end_before(int group) const {
    return group == 0 ? 0 : i64(offsets[group - 1]) + sizes[group - 1];
  }
  TE_DEVICE i64 gap_before(int group) const { return offsets[group] - end_before(group); }

  TE_DEVICE GroupSums sum_before(int end) const {
    i64 grouped = 0;
    u32 tiles = 0, gap_tiles = 0;
    bool is_sound = true;
    for (int group = thread_index(); group < end; group += kWarp) {
      const i32 size = sizes[group];
      is_sound &= size >= 0;
      grouped += size;
      tiles += count_tiles(size);
      if constexpr (HasOffsets) {
        is_sound &= gap_before(group) >= 0 && i64(offsets[group]) + size <= rows;
        gap_tiles += count_tiles(gap_before(group));
      }
    }
    // Apart, the halves of a sound lane's rows cannot overflow.
    is_sound &= grouped <= rows;
    const i64 total = (i64(warp_sum(u32(grouped) >> 16)) << 16) + warp_sum(u32(grouped) & 0xFFFFu);
    return {total, int(warp_sum(tiles)), int(warp_sum(gap_tiles)),
            ballot(!is_sound) == 0 && total <= rows};
  }
};

// Writes the tiles of a group or a gap.
TE_DEVICE void write_tiles(GroupTile *tiles, int number, i64 first_row, i64 rows) {
  const Group span = {i32(first_row), i32(rows), 0, i32(count_tiles(rows))};
  for (int index = thread_index(); index < span.tiles; index += kWarp)
    tiles[index] = cut_tile(number, span, index);
}

// `offsets` is only read with `HasOffsets`, and `errors` only written with a `Flag`. Each warp
// checks all groups for itself, so that none has to wait for another.
template <int Count, int MostTiles, bool HasOffsets, i32 Flag>
TE_DEVICE void group_table(u32 cta, const i32 *sizes, const i32 *offsets, i32 *errors, i32 *table,
                           i64 rows) {
  const GroupList<Count, HasOffsets> list = {sizes, offsets, rows};
  const int number = int(cta);
  const bool is_last = number == Count;
  GroupSums all = list.sum_before(Count), before = list.sum_before(number);
  const bool is_sound = all.is_sound;
  if (!is_sound)
    all = before = {};

  const i64 gap_start = HasOffsets && is_sound ? list.end_before(number) : before.rows;
  const i64 gap_end = is_last ? rows : HasOffsets && is_sound ? offsets[number] : gap_start;
  GroupTile *tiles = reinterpret_cast<GroupTile *>(table) + 1 + Count;
  write_tiles(tiles + all.tiles + before.gap_tiles, kNoGroup, gap_start, gap_end - gap_start);

  if (!is_last) {
    const i32 size = is_sound ? sizes[number] : 0;
    write_tiles(tiles + before.tiles, number, gap_end, size);
    if (thread_index() == 0)
      reinterpret_cast<Group *>(table)[1 + number] = {i32(gap_end), size, before.tiles,
                                                      i32(count_tiles(size))};
    return;
  }

  const int used = all.tiles + all.gap_tiles + int(count_tiles(gap_end - gap_start));
  for (int index = used + thread_index(); index < MostTiles; index += kWarp)
    tiles[index] = {kNoGroup, 0, 0, 0};
  if (thread_index() != 0)
    return;
  *reinterpret_cast<TableHeader *>(table) = {all.tiles, used, i32(all.rows), 0};
  if (Flag != 0 && !is_sound)
    *errors |= Flag;
}

} // namespace te
