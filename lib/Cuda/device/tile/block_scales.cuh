// The largest magnitude in each block of a matrix, and arrays with one entry for each block.

#pragma once

#include "tile/amax.cuh"

namespace te {

template <int Lanes, bool KeepsNaN>
TE_DEVICE float largest_among_lanes(float largest) {
  TE_UNROLL
  for (int mask = Lanes / 2; mask > 0; mask /= 2)
    largest = larger_magnitude<KeepsNaN>(largest, shuffle_xor(largest, mask));
  return largest;
}

// How the threads of a tile share blocks of `Columns` columns.
template <class Tile, int Columns>
struct BlockShape {
  static constexpr int kLanes = kLeast<Columns / kVector, Tile::kThreadsPerRow>;
  // Of each thread.
  static constexpr int kColumns = kLeast<Columns / kLanes, Tile::kVectors * kVector>;
  static constexpr int kPerThread = (Tile::kVectors * kVector + kColumns - 1) / kColumns;
};

// For each block across, the largest magnitude in each of a thread's rows and those of its lanes.
// With `Together`, in all of these rows that exist.
template <class Shape, bool KeepsNaN, bool Together, class Tile, class Value>
TE_DEVICE auto largest_in_rows(const Tile &tile, int step, const Value &value) {
  Fragment<Together ? 1 : Tile::kRowsPerThread, Shape::kPerThread, Shape::kColumns> result;
  Largest<KeepsNaN, Tile, Value> own[result.kRows][Shape::kPerThread];
  TE_UNROLL
  for (int row = 0; row < Tile::kRowsPerThread; ++row) {
    TE_UNROLL
    for (int vector = 0; vector < Tile::kVectors; ++vector)
      own[Together ? 0 : row][vector * kVector / Shape::kColumns].add(
          tile, value, row, vector, !Together || tile.has_row(step, row));
  }
  TE_UNROLL
  for (int index = 0; index < result.kRows * Shape::kPerThread; ++index) {
    int row = index / Shape::kPerThread, block = index % Shape::kPerThread;
    result.values[row][block] = largest_among_lanes<Shape::kLanes, KeepsNaN>(own[row][block].get());
  }
  return result;
}

// Both rows go through each comparison and each shuffle at once.
template <class Shape, bool KeepsNaN, bool Together, class Tile, int Columns>
  requires(!KeepsNaN && !Together)
TE_DEVICE auto largest_in_rows(const Tile &tile, int, const Bf16RowPair<Columns> &value) {
  u32 pairs[Shape::kPerThread] = {};
  TE_UNROLL
  for (int vector = 0; vector < Tile::kVectors; ++vector) {
    u32 &pair = pairs[vector * kVector / Shape::kColumns], raised = pair;
    TE_UNROLL
    for (int element = 0; element < kVector; ++element)
      raised = raise_bf16_pair(raised, value.words[vector * kVector + element]);
    pair = tile.has_column(vector, 0) ? raised : pair;
  }
  Fragment<2, Shape::kPerThread, Shape::kColumns> result;
  TE_UNROLL
  for (int block = 0; block < Shape::kPerThread; ++block) {
    u32 pair = pairs[block];
    TE_UNROLL
    for (int mask = Shape::kLanes / 2; mask > 0; mask /= 2)
      pair = raise_bf16_pair(pair, to_bits(shuffle_xor(from_bits(pair), mask)));
    result.values[0][block] = fabsf(widen_bf16_half(pair, 0));
    result.values[1][block] = fabsf(widen_bf16_half(pair, 1));
  }
  return result;
}

template <int Rows, int Columns, bool KeepsNaN, class Memory, class Tile, class Value>
TE_DEVICE auto block_amax(const Tile &tile, int step, const Value &value) {
  using Shape = BlockShape<Tile, Columns>;
  constexpr bool kIsWholeStep = Rows > 1 && Rows == Tile::kStepRows;
  const auto in_row = largest_in_rows<Shape, KeepsNaN, kIsWholeStep>(tile, step, value);
  if constexpr (Rows == 1) {
    return in_row;
  } else {
    static_assert(Tile::kStepRows % Rows == 0 && Tile::kSegmentsPerCta == 1);
    // Steps use two sets in turn, so that no barrier has to follow the reads.
    constexpr int kTeams = Tile::kThreadsPerRow / Shape::kLanes;
    constexpr int kOwn = decltype(in_row)::kRows;
    constexpr int kDown = kOwn * Tile::kRowTeams, kParts = kIsWholeStep ? kDown : Rows;
    constexpr int kSet = Shape::kPerThread * kTeams * kDown;
    float *set = Memory::template array<float, 2 * kSet>() + (step & 1) * kSet;
    auto parts = [&](int block) {
      return set + (block * kTeams + tile.thread_in_row / Shape::kLanes) * kDown;
    };
    auto place = [&](int row) { return u32(kIsWholeStep ? tile.team : tile.row_in_step(row)); };
    const int member = tile.thread_in_row % Shape::kLanes;
    TE_UNROLL
    for (int index = 0; index < kOwn * Shape::kPerThread; ++index) {
      int row = index / Shape::kPerThread, block = index % Shape::kPerThread;
      if (member == 0)
        parts(block)[place(row)] =
            kIsWholeStep || tile.has_row(step, row) ? in_row.values[row][block] : 0.0f;
    }
    sync_cta();

    auto result = in_row;
    TE_UNROLL
    for (int index = 0; index < kOwn * Shape::kPerThread; ++index) {
      int row = index / Shape::kPerThread, block = index % Shape::kPerThread;
      const float *first = parts(block) + (kIsWholeStep ? 0 : place(row) / Rows * Rows);
      float largest = 0;
      TE_UNROLL
      for (int part = 0; part < kParts; part += Shape::kLanes)
        largest = larger_magnitude<KeepsNaN>(largest, first[u32(part + member) % kParts]);
      result.values[row][block] = largest_among_lanes<Shape::kLanes, KeepsNaN>(largest);
    }
    return result;
  }
}

// The largest magnitude in each of a few neighbouring columns, in 16 bytes.
template <bool KeepsNaN, class Value>
struct alignas(16) ColumnMaxima {
  static constexpr int kColumns = 4;
  float values[kColumns];

  static TE_DEVICE ColumnMaxima of(const Value &value, int row, int first) {
    return {{value.at(row, first), value.at(row, first + 1), value.at(row, first + 2),
             value.at(row, first + 3)}};
  }

  TE_DEVICE void raise(const ColumnMaxima &other) {
    TE_UNROLL
    for (int column = 0; column < kColumns; ++column)
      values[column] = larger_magnitude<KeepsNaN>(values[column], other.values[column]);
  }

  TE_DEVICE float at(int column) const { return values[column]; }
};

template <int Rows, int Vectors>
struct ColumnMaxima<false, Bf16Fragment<Rows, Vectors>> {
  static constexpr int kColumns = kVector;
  Vector<bf16> values;

  static TE_DEVICE ColumnMaxima of(const Bf16Fragment<Rows, Vectors> &value, int row, int first) {
    return {value.template narrowed<bf16>(row, first / kVector)};
  }

  TE_DEVICE void raise(const ColumnMaxima &other) {
    TE_UNROLL
    for (int word = 0; word < kColumns / 2; ++word)
      values.words[word] = raise_bf16_pair(values.words[word], other.values.words[word]);
  }

  TE_DEVICE float at(int column) const { return fabsf(values.widened(column)); }
};

// Blocks of `Rows` rows in a single column. Each thread takes the largest of its own rows in a
// block, and then that of the parts that all teams have left in shared memory.
template <int Rows, bool KeepsNaN, class Memory, class Tile, class Value>
TE_DEVICE auto column_amax(const Tile &tile, int step, const Value &value) {
  static_assert(Tile::kStepRows % Rows == 0);
  using Piece = ColumnMaxima<KeepsNaN, Value>;
  constexpr int kParts = kLeast<Tile::kRowTeams, Rows>, kOwn = Rows / kParts;
  constexpr int kBlocks = Tile::kRowsPerThread / kOwn,
                kPieces = Tile::kVectors * kVector / Piece::kColumns;
  constexpr int kAcross = Tile::kSlots / Piece::kColumns, kTeam = kAcross / kPieces;
  // Steps use two sets in turn, so that no barrier has to follow the reads.
  constexpr int kSet = kBlocks * Tile::kRowTeams * kAcross;
  Piece *set =
      Memory::template array<Piece, 2 * kSet>() + (step & 1) * kSet + u32(thread_index()) % kTeam;
  TE_UNROLL
  for (int index = 0; index < kBlocks * kPieces; ++index) {
    int block = index / kPieces, piece = index % kPieces;
    Piece largest = {};
    TE_UNROLL
    for (int row = block * kOwn; row < (block + 1) * kOwn; ++row)
      if (tile.has_row(step, row))
        largest.raise(Piece::of(value, row, piece * Piece::kColumns));
    set[(block * Tile::kRowTeams + tile.team) * kAcross + piece * kTeam] = largest;
  }
  sync_cta();

  Fragment<kBlocks == 1 ? 1 : Tile::kRowsPerThread, Tile::kVectors * kVector> result;
  const Piece *first = set + u32(tile.team) / kParts * kParts * kAcross;
  TE_UNROLL
  for (int index = 0; index < result.kRows * kPieces; ++index) {
    int row = index / kPieces, piece = index % kPieces;
    const Piece *parts = first + row / kOwn * Tile::kRowTeams * kAcross + piece * kTeam;
    Piece largest = parts[0];
    TE_UNROLL
    for (int part = 1; part < kParts; ++part)
      largest.raise(Piece(parts[part * kAcross]));
    TE_UNROLL
    for (int column = 0; column < Piece::kColumns; ++column)
      result.values[row][piece * Piece::kColumns + column] = largest.at(column);
  }
  return result;
}

enum class Order { compact, swizzled, swizzled_transposed };

// #te_kernel.scale_array, for a tile program that starts at `Row` and `Column` of the tensor.
template <int Rows, i64 Columns, i64 Row, i64 Column, Order Kind>
struct ScaleArray {
  static constexpr int kRows = Rows;
  static constexpr i64 kColumns = Columns, kRow = Row, kColumn = Column;
  i64 offset, first_stride, second_stride;

  static constexpr bool kIsLinearDown = Rows == 1 && Kind == Order::compact;

  // Without `offset`.
  TE_DEVICE i64 index(u64 row, u64 column) const {
    u64 down = row / Rows, across = column / Columns;
    if constexpr (Kind == Order::compact)
      return down * first_stride + across * second_stride;
    u64 i = Kind == Order::swizzled ? down : across, j = Kind == Order::swizzled ? across : down;
    return i / 128 * first_stride + j / 4 * second_stride +
           u32(i % 32 * 16 + i % 128 / 32 * 4 + j % 4);
  }

  // The array of one group, if each has its own and `first_stride` is the size of a tile's part.
  template <class Group>
  TE_DEVICE ScaleArray restarted(const Group &group) const {
    const i64 step = 128 / (Kind == Order::swizzled ? Columns : Rows) / 4 * second_stride;
    return {offset + group.first_tile * (first_stride - step), group.tiles * step, second_stride};
  }

  // The blocks that fill a group's last tile have entries too.
  template <class Tile>
  static TE_DEVICE bool has_row(const Tile &tile, int step, int row) {
    return Tile::kFillsTile && Rows > 1 ? tile.has_group() : tile.has_row(step, row);
  }

  // The columns of a thread that surely share a block.
  template <class Tile>
  static constexpr int kRepeat =
      Tile::kAlignedVectors && (Columns | Column) % kVector == 0 ? kVector : 1;
};

template <i64 Number>
constexpr bool kIsPowerOfTwo = (Number & (Number - 1)) == 0;

// The entries of a thread's elements in one step. Where an element's distance from the thread's
// first has no bit in common with the position of that one, their indices just add up: all but one
// of the addresses are then constant offsets.
template <class Tile, class Layout, class T>
class Entries {
public:
  TE_DEVICE Entries(const Tile &tile, int step, T *buffer, const Layout &layout)
      : layout(layout), down(Layout::kRow + tile.first_row + tile.row(step, 0)),
        across(Layout::kColumn + tile.first_column + tile.column(0)),
        first(buffer + layout.offset + (kAddsUp ? layout.index(down, across) : 0)) {}

  TE_DEVICE T *at(int row, int column) const {
    return first +
           layout.index((kAddsUp ? 0 : down) + below(row), (kAddsUp ? 0 : across) + right(column));
  }

  // False only where no thread's element starts a block.
  static TE_DEVICE bool may_start_block(int row, int column) {
    return !kAddsUp || is_corner(below(row), right(column));
  }

  TE_DEVICE bool starts_block(int row, int column) const {
    return kAddsUp ? is_corner(down, across) : is_corner(down + below(row), across + right(column));
  }

private:
  static constexpr int kHeight = Tile::kRowsPerThread * Tile::kRowSpacing;
  static constexpr bool kAddsDown =
      Layout::kIsLinearDown || (Tile::kAlignedRows && kIsPowerOfTwo<kHeight> &&
                                kIsPowerOfTwo<Layout::kRows> && Layout::kRow % kHeight == 0);
  static constexpr bool kAddsUp = kAddsDown && Tile::kSegmentColumns == Tile::kSegmentSlots &&
                                  kIsPowerOfTwo<Tile::kSegmentColumns> &&
                                  kIsPowerOfTwo<Layout::kColumns> &&
                                  Layout::kColumn % Tile::kSegmentColumns == 0;

  static TE_DEVICE bool is_corner(u64 row, u64 column) {
    return row % Layout::kRows == 0 && column % Layout::kColumns == 0;
  }
  static TE_DEVICE u64 below(int row) { return row * Tile::kRowSpacing; }
  static TE_DEVICE u64 right(int column) {
    return column / kVector * Tile::kThreadsPerRow * kVector + column % kVector;
  }

  const Layout &layout;
  u64 down, across;
  T *first;
};

// Writes the value at each block's first row and column.
template <class Tile, class T, class Layout, class Value>
TE_DEVICE void store_scales(const Tile &tile, int step, T *buffer, const Layout &layout,
                            const Value &value) {
  static_assert(sizeof(T) == 1 || is_same<T, float>);
  const Entries<Tile, Layout, T> entries(tile, step, buffer, layout);
  TE_UNROLL
  for (int row = 0; row < Tile::kRowsPerThread; ++row) {
    TE_UNROLL
    for (int column = 0; column < Tile::kVectors * kVector;
         column += Layout::template kRepeat<Tile>) {
      if (!entries.may_start_block(row, column))
        continue;
      Vector<T> entry = {};
      entry.insert(0, narrow<T>(value.at(row, column)));
      store_entry_if<sizeof(T)>(entries.starts_block(row, column) &&
                                    Layout::has_row(tile, step, row) &&
                                    tile.has_column(column / kVector, column % kVector),
                                entries.at(row, column), entry.words[0]);
    }
  }
}

// te_kernel.load_scales. Like a Reader, it is a step ahead if the schedule prefetches.
template <class Tile, class Layout, class T>
class ScaleReader {
public:
  TE_DEVICE ScaleReader(const Tile &tile, const T *buffer, const Layout &layout)
      : tile(tile), buffer(buffer), layout(layout) {
    fetch(0);
  }

  TE_DEVICE auto read(int step) {
    if (Tile::kPrefetch == 0 && step > 0)
      fetch(step);
    Fragment<kRows, kEntries, kRepeat> result;
    TE_UNROLL
    for (int index = 0; index < kRows * kEntries; ++index)
      result.values[index / kEntries][index % kEntries] = widen_entry(next[index]);
    if (Tile::kPrefetch > 0 && step + 1 < tile.steps())
      fetch(step + 1);
    return result;
  }

private:
  static constexpr int kRepeat = Layout::template kRepeat<Tile>;
  static constexpr bool kOneBlockDown =
      Layout::kRows % Tile::kStepRows == 0 && Layout::kRow % Tile::kStepRows == 0;
  static constexpr int kRows = kOneBlockDown ? 1 : Tile::kRowsPerThread;
  static constexpr int kEntries = Tile::kVectors * kVector / kRepeat;

  static TE_DEVICE float widen_entry(u32 bits) {
    if constexpr (is_same<T, float>)
      return from_bits(bits);
    else
      return widen(T{u8(bits)});
  }

  TE_DEVICE void fetch(int step) {
    const Entries<Tile, Layout, const T> entries(tile, step, buffer, layout);
    TE_UNROLL
    for (int index = 0; index < kRows * kEntries; ++index) {
      int row = index / kEntries, column = index % kEntries * kRepeat;
      bool exists =
          Layout::has_row(tile, step, row) && tile.has_column(column / kVector, column % kVector);
      next[index] = load_entry_if<sizeof(T)>(exists, entries.at(row, column));
    }
  }

  const Tile &tile;
  const T *buffer;
  const Layout &layout;
  u32 next[kRows * kEntries];
};

} // namespace te
