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

// Windows of `Rows` rows in a single column. Each thread takes the largest of its own rows in a
// window, and then that of the parts that all teams have left in shared memory.
template <int Rows, bool KeepsNaN, class Memory, class Tile, class Value>
TE_DEVICE auto column_max(const Tile &tile, int step, const Value &value) {
  static_assert(Tile::kStepRows % Rows == 0);
  constexpr int kParts = kLeast<Tile::kGroups, Rows>, kOwn = Rows / kParts;
  constexpr int kWindows = Tile::kRows / kOwn, kQuads = Tile::kVectors * kVector / 4;
  constexpr int kAcross = Tile::kSlots / 4, kTeam = kAcross / kQuads;
  struct alignas(16) Quad {
    float of[4];
  };
  // Steps use two sets in turn, so that no barrier has to follow the reads.
  constexpr int kSet = kWindows * Tile::kGroups * kAcross;
  Quad *set =
      Memory::template array<Quad, 2 * kSet>() + (step & 1) * kSet + u32(thread_index()) % kTeam;
  TE_UNROLL
  for (int index = 0; index < kWindows * kQuads; ++index) {
    int window = index / kQuads, quad = index % kQuads;
    Quad largest = {};
    TE_UNROLL
    for (int row = window * kOwn; row < (window + 1) * kOwn; ++row) {
      TE_UNROLL
      for (int column = 0; column < 4; ++column)
        if (tile.has_row(step, row))
          largest.of[column] =
              larger_magnitude<KeepsNaN>(largest.of[column], value.at(row, 4 * quad + column));
    }
    set[(window * Tile::kGroups + tile.group) * kAcross + quad * kTeam] = largest;
  }
  sync_block();

  Fragment<kWindows == 1 ? 1 : Tile::kRows, 4 * kQuads> result;
  const Quad *first = set + u32(tile.group) / kParts * kParts * kAcross;
  TE_UNROLL
  for (int index = 0; index < result.kRows * kQuads; ++index) {
    int row = index / kQuads, quad = index % kQuads;
    const Quad *parts = first + row / kOwn * Tile::kGroups * kAcross + quad * kTeam;
    Quad largest = parts[0];
    TE_UNROLL
    for (int part = 1; part < kParts; ++part) {
      const Quad other = parts[part * kAcross];
      TE_UNROLL
      for (int column = 0; column < 4; ++column)
        largest.of[column] = larger_magnitude<KeepsNaN>(largest.of[column], other.of[column]);
    }
    TE_UNROLL
    for (int column = 0; column < 4; ++column)
      result.values[row][4 * quad + column] = largest.of[column];
  }
  return result;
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

  // The array of one group, if each has its own and `first_stride` is the size of a tile's part.
  template <class Group>
  TE_DEVICE Windows restarted(const Group &group) const {
    const i64 step = 128 / (Kind == Order::swizzled ? Columns : Rows) / 4 * second_stride;
    return {offset + group.first_tile * (first_stride - step), group.tiles * step, second_stride};
  }

  // The windows that fill a group's last tile have entries too.
  template <class Tile>
  static TE_DEVICE bool has_row(const Tile &tile, int step, int row) {
    return Tile::kFillsBand && Rows > 1 ? tile.has_group() : tile.has_row(step, row);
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
    bool exists = Layout::has_row(tile, step, row);
    TE_UNROLL
    for (int column = 0; column < Tile::kVectors * kVector;
         column += Layout::template kRepeat<Tile>) {
      int vector = column / kVector, element = column % kVector;
      u64 across = Layout::kColumn + tile.first_column + tile.column(vector) + element;
      if (down % Layout::kRows == 0 && across % Layout::kColumns == 0 && exists &&
          tile.has_column(vector, element))
        buffer[layout.index(down, across)] = narrow<T>(value.at(row, column));
    }
  }
}

// te_kernel.load_windows. Like a Reader, it is a step ahead if the schedule prefetches.
template <class Tile, class Layout, class T>
class WindowReader {
public:
  TE_DEVICE WindowReader(const Tile &tile, const T *buffer, const Layout &layout)
      : tile(tile), buffer(buffer), layout(layout) {
    fetch(0);
  }

  TE_DEVICE auto read(int step) {
    if (Tile::kPrefetch == 0 && step > 0)
      fetch(step);
    Fragment<kRows, kEntries, kRepeat> result;
    TE_UNROLL
    for (int index = 0; index < kRows * kEntries; ++index)
      result.values[index / kEntries][index % kEntries] = widen(next[index]);
    if (Tile::kPrefetch > 0 && step + 1 < tile.steps())
      fetch(step + 1);
    return result;
  }

private:
  static constexpr int kRepeat = Layout::template kRepeat<Tile>;
  static constexpr bool kOneWindowDown =
      Layout::kRows % Tile::kStepRows == 0 && Layout::kRow % Tile::kStepRows == 0;
  static constexpr int kRows = kOneWindowDown ? 1 : Tile::kRows;
  static constexpr int kEntries = Tile::kVectors * kVector / kRepeat;

  TE_DEVICE void fetch(int step) {
    TE_UNROLL
    for (int index = 0; index < kRows * kEntries; ++index) {
      int row = index / kEntries, column = index % kEntries * kRepeat;
      int vector = column / kVector, element = column % kVector;
      u64 down = Layout::kRow + tile.first_row + tile.row(step, row);
      u64 across = Layout::kColumn + tile.first_column + tile.column(vector) + element;
      bool exists = Layout::has_row(tile, step, row) && tile.has_column(vector, element);
      next[index] = exists ? buffer[layout.index(down, across)] : T{};
    }
  }

  const Tile &tile;
  const T *buffer;
  const Layout &layout;
  T next[kRows * kEntries];
};

} // namespace te
