// The largest magnitude in each window of a matrix, and arrays with one entry for each window.

#pragma once

#include "reduce.cuh"

namespace te {

template <int Lanes, bool KeepsNaN>
TE_DEVICE float largest_among_lanes(float largest) {
  TE_UNROLL
  for (int mask = Lanes / 2; mask > 0; mask /= 2)
    largest = larger_magnitude<KeepsNaN>(largest, shuffle_xor(largest, mask));
  return largest;
}

// How the threads of a tile share windows of `Columns` columns.
template <class Tile, int Columns>
struct WindowShape {
  static constexpr int kLanes = kLeast<Columns / kVector, Tile::kLanes>;
  // Of each thread.
  static constexpr int kColumns = kLeast<Columns / kLanes, Tile::kVectors * kVector>;
  static constexpr int kPerThread = (Tile::kVectors * kVector + kColumns - 1) / kColumns;
};

template <int Rows, int Columns, bool KeepsNaN, class Memory, class Tile, class Value>
TE_DEVICE auto window_max(const Tile &tile, int step, const Value &value) {
  using Shape = WindowShape<Tile, Columns>;
  Fragment<Tile::kRows, Shape::kPerThread, Shape::kColumns> in_row = {};
  TE_UNROLL
  for (int row = 0; row < Tile::kRows; ++row) {
    TE_UNROLL
    for (int vector = 0; vector < Tile::kVectors; ++vector) {
      float &largest = in_row.values[row][vector * kVector / Shape::kColumns];
      largest = largest_in_vector<KeepsNaN>(tile, value, row, vector, largest);
    }
    TE_UNROLL
    for (float &largest : in_row.values[row])
      largest = largest_among_lanes<Shape::kLanes, KeepsNaN>(largest);
  }
  if constexpr (Rows == 1) {
    return in_row;
  } else {
    static_assert(Tile::kStepRows % Rows == 0 && Tile::kRuns == 1);
    // Steps use two sets in turn, so that no barrier has to follow the reads.
    constexpr int kTeams = Tile::kLanes / Shape::kLanes;
    constexpr int kSet = Shape::kPerThread * kTeams * Tile::kStepRows;
    float *set = Memory::template array<float, 2 * kSet>() + (step & 1) * kSet;
    auto parts = [&](int window) {
      return set + (window * kTeams + tile.lane / Shape::kLanes) * Tile::kStepRows;
    };
    const int member = tile.lane % Shape::kLanes;
    TE_UNROLL
    for (int index = 0; index < Tile::kRows * Shape::kPerThread; ++index) {
      int row = index / Shape::kPerThread, window = index % Shape::kPerThread;
      if (member == 0)
        parts(window)[tile.row_in_step(row)] =
            tile.has_row(step, row) ? in_row.values[row][window] : 0.0f;
    }
    sync_block();

    Fragment<Rows == Tile::kStepRows ? 1 : Tile::kRows, Shape::kPerThread, Shape::kColumns> result;
    TE_UNROLL
    for (int index = 0; index < result.kRows * Shape::kPerThread; ++index) {
      int row = index / Shape::kPerThread, window = index % Shape::kPerThread;
      const float *first = parts(window) + u32(tile.row_in_step(row)) / Rows * Rows;
      float largest = 0;
      TE_UNROLL
      for (int part = 0; part < Rows; part += Shape::kLanes)
        largest = larger_magnitude<KeepsNaN>(largest, first[(part + member) % Rows]);
      result.values[row][window] = largest_among_lanes<Shape::kLanes, KeepsNaN>(largest);
    }
    return result;
  }
}

enum class Order { compact, swizzled, swizzled_transposed };

// #te_kernel.windows, for a section that starts at `Row` and `Column` of the tensor.
template <int Rows, i64 Columns, i64 Row, i64 Column, Order Kind>
struct Windows {
  static constexpr int kRows = Rows;
  static constexpr i64 kColumns = Columns, kRow = Row, kColumn = Column;
  i64 offset, first_stride, second_stride;

  TE_DEVICE i64 index(u64 row, u64 column) const {
    u64 down = row / Rows, across = column / Columns;
    if constexpr (Kind == Order::compact)
      return offset + down * first_stride + across * second_stride;
    u64 i = Kind == Order::swizzled ? down : across, j = Kind == Order::swizzled ? across : down;
    return offset + i / 128 * first_stride + j / 4 * second_stride +
           u32(i % 32 * 16 + i % 128 / 32 * 4 + j % 4);
  }

  // The columns of a thread that surely share a window.
  template <class Tile>
  static constexpr int kRepeat =
      Tile::kAlignedVectors && (Columns | Column) % kVector == 0 ? kVector : 1;
};

// Writes the value at each window's first row and column.
template <class Tile, class T, class Layout, class Value>
TE_DEVICE void store_windows(const Tile &tile, int step, T *buffer, const Layout &layout,
                             const Value &value) {
  TE_UNROLL
  for (int row = 0; row < Tile::kRows; ++row) {
    u64 down = Layout::kRow + tile.first_row + tile.row(step, row);
    TE_UNROLL
    for (int column = 0; column < Tile::kVectors * kVector;
         column += Layout::template kRepeat<Tile>) {
      int vector = column / kVector, element = column % kVector;
      u64 across = Layout::kColumn + tile.first_column + tile.column(vector) + element;
      if (down % Layout::kRows == 0 && across % Layout::kColumns == 0 && tile.has_row(step, row) &&
          tile.has_column(vector, element))
        buffer[layout.index(down, across)] = narrow<T>(value.at(row, column));
    }
  }
}

template <class Tile, class T, class Layout>
TE_DEVICE auto load_windows(const Tile &tile, int step, const T *buffer, const Layout &layout) {
  constexpr int kRepeat = Layout::template kRepeat<Tile>;
  constexpr bool kOneWindowDown =
      Layout::kRows % Tile::kStepRows == 0 && Layout::kRow % Tile::kStepRows == 0;
  Fragment<kOneWindowDown ? 1 : Tile::kRows, Tile::kVectors * kVector / kRepeat, kRepeat> result;
  TE_UNROLL
  for (int row = 0; row < result.kRows; ++row) {
    u64 down = Layout::kRow + tile.first_row + tile.row(step, row);
    TE_UNROLL
    for (int column = 0; column < Tile::kVectors * kVector; column += kRepeat) {
      int vector = column / kVector, element = column % kVector;
      u64 across = Layout::kColumn + tile.first_column + tile.column(vector) + element;
      bool exists = tile.has_row(step, row) && tile.has_column(vector, element);
      result.values[row][column / kRepeat] =
          widen(exists ? buffer[layout.index(down, across)] : T{});
    }
  }
  return result;
}

} // namespace te
