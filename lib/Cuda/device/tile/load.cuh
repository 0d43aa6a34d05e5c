// Reads from device memory into fragments. What lies outside the matrix is unspecified.

#pragma once

#include "tile/tile.cuh"

namespace te {

// The addressing of te_kernel.load.
template <i64 Offset, i64 RowStride, i64 ColumnStride>
struct Strides {
  static constexpr i64 kOffset = Offset, kRow = RowStride, kColumn = ColumnStride;
  static constexpr bool kAligned = ColumnStride == 1 && (Offset | RowStride) % kVector == 0;

  template <class Tile>
  TE_DEVICE Strides in(const Tile &) const {
    return *this;
  }

  template <class Tile>
  static TE_DEVICE i64 index(const Tile &tile, int step, int row, int vector) {
    return Offset + (tile.first_row + tile.row(step, 0)) * RowStride +
           (tile.first_column + tile.column(0)) * ColumnStride +
           distance<Tile>(row, vector, RowStride, ColumnStride);
  }
};

// #te_kernel.gather, over a matrix of `rows` rows.
template <class Plain, u32 Copies>
struct Gather {
  static constexpr i64 kRow = Plain::kRow, kColumn = Plain::kColumn;
  static constexpr bool kAligned = Plain::kAligned;
  const i32 *sources;
  i64 rows;
  u32 held = 0;

  // A load of its source would delay each step. So where a team has a lane for each of its rows,
  // the lanes load them all at the start.
  template <class Tile>
  static constexpr bool kHoldsSources =
      (kWarp % Tile::kThreadsPerRow == 0 && Tile::kTileRows > Tile::kStepRows &&
       Tile::kTileRows <= Tile::kRowTeams * Tile::kThreadsPerRow);

  template <class Tile>
  TE_DEVICE Gather in(const Tile &tile) const {
    return {sources, rows, kHoldsSources<Tile> ? load_source(tile, 0, tile.thread_in_row) : 0};
  }

  // Whole warps call this.
  template <class Tile>
  TE_DEVICE i64 index(const Tile &tile, int step, int row, int vector) const {
    const int first_lane = thread_index() % kWarp - tile.thread_in_row;
    const u32 source =
        kHoldsSources<Tile>
            ? shuffle_bits(held, (first_lane + step * Tile::kRowsPerThread + row) & (kWarp - 1))
            : load_source(tile, step, row);
    return Plain::kOffset + source * kRow + (tile.first_column + tile.column(vector)) * kColumn;
  }

  template <class Tile>
  TE_DEVICE u32 load_source(const Tile &tile, int step, int row) const {
    u32 source = 0, last = u32(rows - 1);
    if (tile.has_row(step, row))
      source = u32(sources[tile.first_row + tile.row(step, row)]) / Copies;
    return source < last ? source : last;
  }
};

// Renumbers the CTAs of a tile program that gathers, so that they finish a raster group of columns
// before they start the next. The matrix is read several times over, and only a raster group stays
// in L2.
template <class Tile>
TE_DEVICE u32 order_by_raster_groups(u32 cta, u32 row_tiles) {
  constexpr u32 kRasterGroupColumns = 256, kAcross = Tile::kTilesAcross;
  constexpr u32 kRasterGroup = (kRasterGroupColumns + Tile::kWidth - 1) / Tile::kWidth;
  const u32 first = cta / (row_tiles * kRasterGroup) * kRasterGroup,
            inside = cta - first * row_tiles;
  const u32 width = kAcross % kRasterGroup == 0 || first + kRasterGroup <= kAcross
                        ? kRasterGroup
                        : kAcross - first;
  return inside / width * kAcross + first + inside % width;
}

// A fragment as it lies in memory, which takes fewer registers while it waits to be used.
template <class Tile, class Layout, class T>
struct Packed {
  static constexpr int kRows = Layout::kRow ? Tile::kRowsPerThread : 1;
  static constexpr int kVectors = Layout::kColumn ? Tile::kVectors : 1;
  static constexpr int kElements = Layout::kColumn ? kVector : 1;
  Vector<T> vectors[kRows][kVectors];

  TE_DEVICE void fetch(const Tile &tile, const T *buffer, int step, const Layout &layout) {
    TE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      TE_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        Vector<T> &target = vectors[row][vector];
        target = {};
        const i64 index = layout.index(tile, step, row, vector);
        if (Layout::kRow && !tile.has_row(step, row))
          continue;
        if constexpr (Layout::kColumn == 0) {
          target.insert(0, element_at(buffer, index));
        } else if constexpr (Layout::kAligned && Tile::kWholeVectors) {
          if (tile.has_column(vector, 0))
            target = *reinterpret_cast<const Vector<T> *>(locate(buffer, index));
        } else {
          TE_UNROLL
          for (int element = 0; element < kVector; ++element)
            if (tile.has_column(vector, element))
              target.insert(element, element_at(buffer, index + element * Layout::kColumn));
        }
      }
    }
  }

  TE_DEVICE auto widened() const
    requires(is_same<T, bf16> && Layout::kRow != 0 && Layout::kColumn != 0)
  {
    Bf16Fragment<kRows, kVectors> result;
    TE_UNROLL
    for (int index = 0; index < kRows * kVectors; ++index)
      result.vectors[index / kVectors][index % kVectors] =
          vectors[index / kVectors][index % kVectors];
    return result;
  }

  TE_DEVICE auto widened() const {
    Fragment<kRows, kVectors * kElements> result;
    TE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      TE_UNROLL
      for (int column = 0; column < kVectors * kElements; ++column)
        result.values[row][column] = vectors[row][column / kVector].widened(column % kVector);
    }
    return result;
  }
};

// Loads what is the same in every row.
template <class Layout, class Tile, class T>
TE_DEVICE auto load(const Tile &tile, const T *buffer) {
  Packed<Tile, Layout, T> packed;
  packed.fetch(tile, buffer, 0, {});
  return packed.widened();
}

// Loads a matrix step by step. If the schedule prefetches, the next step is always on its way, as
// is an only step. Otherwise it holds no registers between steps.
template <class Tile, class Layout, class T>
class Reader {
public:
  TE_DEVICE Reader(const Tile &tile, const T *buffer, Layout layout = {})
      : tile(tile), buffer(buffer), layout(layout.in(tile)) {
    if constexpr (kStartsEarly)
      next.fetch(tile, buffer, 0, this->layout);
  }

  TE_DEVICE auto read(int step) {
    if constexpr (!kStartsEarly)
      next.fetch(tile, buffer, step, layout);
    Packed<Tile, Layout, T> present = next;
    if constexpr (Tile::kPrefetch > 0 && Tile::kTileRows != Tile::kStepRows)
      next.fetch(tile, buffer, step + 1, layout);
    return present.widened();
  }

private:
  static constexpr bool kStartsEarly = Tile::kPrefetch > 0 || Tile::kTileRows == Tile::kStepRows;

  const Tile &tile;
  const T *buffer;
  Layout layout;
  Packed<Tile, Layout, T> next;
};

// Keeps several steps on their way to shared memory, at no cost in registers. Each thread reads
// only what it copied itself, so no barrier is needed.
template <class Tile, class Layout, class Memory, class T>
class AsyncReader {
  static_assert(Layout::kAligned && Tile::kWholeVectors && kBitsOf<T> >= 8);

public:
  TE_DEVICE AsyncReader(const Tile &tile, const T *buffer, Layout layout = {})
      : tile(tile), buffer(buffer), layout(layout.in(tile)) {}

  TE_DEVICE void request(int step) const {
    TE_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      int row = piece / kPerVector / Tile::kVectors, vector = piece / kPerVector % Tile::kVectors;
      auto *source =
          reinterpret_cast<const Piece *>(buffer + layout.index(tile, step, row, vector));
      copy_async_if<sizeof(Piece), kSharesSectors>(tile.has_row(step, row) &&
                                                       tile.has_column(vector, 0),
                                                   place(step, piece), source + piece % kPerVector);
    }
  }

  TE_DEVICE auto read(int step) const {
    Packed<Tile, Layout, T> present;
    TE_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      Piece arrived = *place(step, piece);
      auto &vector =
          present.vectors[piece / kPerVector / Tile::kVectors][piece / kPerVector % Tile::kVectors];
      TE_UNROLL
      for (int word = 0; word < kWords; ++word)
        vector.words[piece % kPerVector * kWords + word] = arrived.words[word];
    }
    return present.widened();
  }

private:
  static constexpr int kWords = kLeast<sizeof(Vector<T>) / 4, 4>;
  struct alignas(4 * kWords) Piece {
    u32 words[kWords];
  };
  static constexpr int kPerVector = int(sizeof(Vector<T>) / sizeof(Piece));
  // L2 would send a sector once for each of its pieces, which costs FP32 a third of its speed.
  static constexpr bool kSharesSectors = kPerVector > 1;
  static constexpr int kPieces = Tile::kRowsPerThread * Tile::kVectors * kPerVector;

  static TE_DEVICE Piece *place(u32 step, int piece) {
    Piece *ring = Memory::template array<Piece, Tile::kPrefetch * kPieces * Tile::kThreads>();
    return ring + (step % Tile::kPrefetch * kPieces + piece) * Tile::kThreads + thread_index();
  }

  const Tile &tile;
  const T *buffer;
  Layout layout;
};

// The asynchronous readers of a tile program move together, one batch of copies to a step.
template <class... Readers>
TE_DEVICE void request(int step, const Readers &...readers) {
  (readers.request(step), ...);
  close_batch();
}

template <class Tile, class... Readers>
TE_DEVICE void request_first_steps(const Readers &...readers) {
  TE_UNROLL
  for (int step = 0; step < Tile::kPrefetch; ++step)
    request(step, readers...);
}

template <class Tile>
TE_DEVICE void await_step() {
  await_batches<Tile::kPrefetch - 1>();
}

} // namespace te
