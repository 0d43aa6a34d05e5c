// Groups of rows, and the skeleton of a tile program over them.
//
// Each group is cut into tiles of up to 128 rows. Floats keep their rows as they lie; grouped codes
// lie in padded rows, where tile `t` starts at row 128 * t.

#pragma once

#include "tile/tile.cuh"

namespace te {

constexpr int kGroupTileRows = 128;
constexpr int kNoGroup = -1;

struct alignas(16) Group {
  i32 first_row, rows, first_tile, tiles;
};

// A tile that is not in use has no group and no height.
struct alignas(16) GroupTile {
  i32 group, first_row, height, row_in_group;
};

// The tiles of the groups come first, and then those of the rows that belong to none.
struct alignas(16) TableHeader {
  i32 grouped_tiles, all_tiles, grouped_rows, unused;
};

TE_DEVICE u32 count_tiles(i64 rows) { return u32((rows + kGroupTileRows - 1) / kGroupTileRows); }

// The tile of `group` that lies `index` tiles after its first.
TE_DEVICE GroupTile cut_tile(int number, const Group &group, int index) {
  int left = group.rows - index * kGroupTileRows;
  return {number, group.first_row + index * kGroupTileRows,
          left < kGroupTileRows ? left : kGroupTileRows,
          number == kNoGroup ? 0 : index * kGroupTileRows};
}

// What group_table.cuh writes: a header, each group, and most_tiles(true) tiles.
template <int Count>
struct TableGroups {
  const i32 *table;
  i64 rows;

  TE_DEVICE u32 most_tiles(bool gaps) const {
    return count_tiles(rows) + (gaps ? 2 * Count : Count);
  }
  TE_DEVICE u32 grouped_tiles() const { return entry<TableHeader>(0).grouped_tiles; }
  TE_DEVICE u32 all_tiles() const { return entry<TableHeader>(0).all_tiles; }
  TE_DEVICE Group group(int index) const { return entry<Group>(1 + index); }
  TE_DEVICE GroupTile tile(u32 index) const { return entry<GroupTile>(1 + Count + index); }

private:
  template <class Entry>
  TE_DEVICE Entry entry(u32 index) const {
    return reinterpret_cast<const Entry *>(table)[index];
  }
};

// Stacked weights need no table.
template <int Count>
struct EqualGroups {
  i64 rows;

  TE_DEVICE u32 most_tiles(bool) const { return Count * tiles_each(); }
  TE_DEVICE u32 grouped_tiles() const { return most_tiles(false); }
  TE_DEVICE u32 all_tiles() const { return most_tiles(true); }

  TE_DEVICE Group group(int index) const {
    return {i32(index * (rows / Count)), i32(rows / Count), i32(index * tiles_each()),
            i32(tiles_each())};
  }

  TE_DEVICE GroupTile tile(u32 index) const {
    int number = int(index / tiles_each());
    return cut_tile(number, group(number), int(index % tiles_each()));
  }

private:
  TE_DEVICE u32 tiles_each() const { return count_tiles(rows / Count); }
};

template <class Tile>
struct Padded : Tile {
  static constexpr bool kAlignedRows = true;
};

// Some rows of one of a group's tiles. CTAs and row tiles are numbered as in a matrix of the padded
// rows. A row tile past the end of its group has no height, but still runs, to fill the group's
// tile with zeros.
template <class Schedule, bool Gaps>
class GroupedTile : public Tile<Schedule> {
  using Base = Tile<Schedule>;
  static constexpr int kRowTilesPerGroupTile = kGroupTileRows / Base::kTileRows;

public:
  static constexpr bool kFillsTile = true, kAlignedRows = false;

  template <class Groups>
  TE_DEVICE GroupedTile(u32 cta, const Groups &groups)
      : Base(cta, i64(groups.most_tiles(Gaps)) * kGroupTileRows) {
    const GroupTile tile = groups.tile(this->row_tile / kRowTilesPerGroupTile);
    const int above = int(this->row_tile % kRowTilesPerGroupTile) * Base::kTileRows,
              left = tile.height - above;
    this->first_row = tile.first_row + above;
    this->height = left < 0                                               ? 0
                   : kRowTilesPerGroupTile == 1 || left < Base::kTileRows ? left
                                                                          : Base::kTileRows;
    this->is_last_row_tile = false;
    expert = tile.group;
    is_idle = Gaps ? tile.height == 0 : expert == kNoGroup;
    starts_group = tile.row_in_group + above == 0;
  }

  static TE_DEVICE int steps() { return Base::kTileRows / Base::kStepRows; }
  TE_DEVICE bool has_group() const { return !Gaps || expert != kNoGroup; }
  TE_DEVICE bool is_first_row_tile() const { return starts_group && has_group(); }
  TE_DEVICE i64 group_offset(i64 stride) const { return has_group() ? expert * stride : 0; }

  // The same row tile, as grouped codes hold it: rows of no group are not there.
  TE_DEVICE auto in_padded_rows() const {
    Padded<GroupedTile> padded{*this};
    padded.first_row = i64(this->row_tile) * Base::kTileRows;
    padded.height = has_group() ? this->height : 0;
    return padded;
  }

  // The number of its group.
  int expert;
  bool is_idle;

private:
  bool starts_group;
};

} // namespace te
