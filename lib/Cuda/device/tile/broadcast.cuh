// Values that are narrower than the matrix, and the indices of its rows and columns.

#pragma once

#include "tile/tile.cuh"

namespace te {

// #te_kernel.column_map.
template <u32 First, u32 Repeat, u32 Period>
struct ColumnMap {
  // Whether a vector reads eight neighbours that start at a multiple of eight, or only one column.
  template <class Tile>
  static constexpr bool kKeepsVectors =
      Tile::kAlignedVectors && Repeat == 1 && Period != 0 && (First | Period) % kVector == 0;
  template <class Tile>
  static constexpr int kRepeat =
      Tile::kAlignedVectors && (First | Repeat) % kVector == 0 ? kVector : 1;

  template <class Tile>
  static TE_DEVICE u32 of(const Tile &tile, int vector, int element) {
    // Left without the tile's place, equal indices are seen to be so, and all that follows merges.
    constexpr bool kRestarts = Period != 0 && Tile::kSegmentColumns % (i64(Repeat) * Period) == 0;
    const u32 own = kRestarts ? u32(tile.column_in_segment(vector))
                              : u32(tile.first_column + tile.column(vector));
    const u32 column = (First + own + element) / Repeat;
    if constexpr (Period == 0)
      return column;
    else
      return column % Period;
  }
};

// te_kernel.load with a column map.
template <i64 Offset, i64 RowStride, class Map, class Tile, class T>
TE_DEVICE auto load_mapped(const Tile &tile, int step, const T *buffer) {
  constexpr int kRows = RowStride ? Tile::kRowsPerThread : 1, kRepeat = Map::template kRepeat<Tile>;
  constexpr int kPerVector = kVector / kRepeat;
  Fragment<kRows, Tile::kVectors * kPerVector, kRepeat> result;
  TE_UNROLL
  for (int index = 0; index < kRows * Tile::kVectors; ++index) {
    const int row = index / Tile::kVectors, vector = index % Tile::kVectors;
    const T *start = buffer + Offset + (tile.first_row + tile.row(step, row)) * RowStride;
    float *values = result.values[row] + vector * kPerVector;
    if constexpr ((RowStride | Offset) % kVector == 0 && Map::template kKeepsVectors<Tile>) {
      // A period keeps this inside the row, so only rows need a mask.
      Vector<T> loaded = {};
      if (RowStride == 0 || tile.has_row(step, row))
        loaded = *reinterpret_cast<const Vector<T> *>(start + Map::of(tile, vector, 0));
      TE_UNROLL
      for (int element = 0; element < kVector; ++element)
        values[element] = loaded.widened(element);
    } else {
      TE_UNROLL
      for (int element = 0; element < kPerVector; ++element) {
        const bool exists =
            (RowStride == 0 || tile.has_row(step, row)) && tile.has_column(vector, element);
        values[element] = exists ? widen(start[Map::of(tile, vector, element)]) : 0.0f;
      }
    }
  }
  return result;
}

template <class Map, class Tile>
TE_DEVICE typename Tile::PerColumn column_index(const Tile &tile) {
  typename Tile::PerColumn result;
  TE_UNROLL
  for (int column = 0; column < Tile::kVectors * kVector; ++column)
    result.values[0][column] = from_bits(Map::of(tile, column / kVector, column % kVector));
  return result;
}

template <i64 First, class Tile>
TE_DEVICE typename Tile::PerRow row_index(const Tile &tile, int step, u64 inner, u64 size) {
  typename Tile::PerRow result;
  TE_UNROLL
  for (int row = 0; row < Tile::kRowsPerThread; ++row) {
    const u64 position = First + tile.first_row + tile.row(step, row);
    // A size is zero only where there are no rows.
    result.values[row][0] = from_bits(tile.has_row(step, row) ? u32(position / inner % size) : 0);
  }
  return result;
}

} // namespace te
