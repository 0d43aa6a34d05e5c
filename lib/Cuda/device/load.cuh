// Reads from device memory into fragments. What lies outside the matrix reads as zero.

#pragma once

#include "tile.cuh"

namespace te {

// The addressing of te_kernel.load.
template <i64 Offset, i64 RowStride, i64 ColumnStride, bool Periodic = false>
struct Strides {
  static constexpr i64 kRow = RowStride;
  static constexpr i64 kColumn = ColumnStride;
  static constexpr bool kAligned =
      ColumnStride == 1 && Offset % kVector == 0 && RowStride % kVector == 0;

  // The first element that this thread holds in the block's first row.
  template <class Tile>
  static TE_DEVICE i64 start(const Tile &tile) {
    i64 column = Periodic ? tile.column_in_run(0) : tile.first_column + tile.column(0);
    return Offset + tile.first_row * RowStride + column * ColumnStride;
  }
};

// A fragment as it lies in memory, which takes fewer registers while it waits to be used.
template <class Tile, class Layout, class T>
class Packed {
public:
  static constexpr int kRows = Layout::kRow ? Tile::kRows : 1;
  static constexpr int kVectors = Layout::kColumn ? Tile::kVectors : 1;
  static constexpr int kElements = Layout::kColumn ? kVector : 1;

  TE_DEVICE void fetch(const Tile &tile, const T *start, int step) {
    start += tile.row(step, 0) * Layout::kRow;
    TE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      TE_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        Vector<T> &target = vectors[row][vector];
        target = {};
        if (Layout::kRow && !tile.has_row(step, row))
          continue;
        const T *source = start + Tile::distance(row, vector, Layout::kRow, Layout::kColumn);
        if constexpr (Layout::kColumn == 0) {
          target.insert(0, *source);
        } else if constexpr (Layout::kAligned && Tile::kWholeVectors) {
          if (tile.has_column(vector, 0))
            target = *reinterpret_cast<const Vector<T> *>(source);
        } else {
          TE_UNROLL
          for (int element = 0; element < kVector; ++element)
            if (tile.has_column(vector, element))
              target.insert(element, source[element * Layout::kColumn]);
        }
      }
    }
  }

  static TE_DEVICE void prefetch(const Tile &tile, const T *start, int step) {
    start += tile.row(step, 0) * Layout::kRow;
    TE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      TE_UNROLL
      for (int vector = 0; vector < kVectors; ++vector)
        if (tile.has_row(step, row) && tile.has_column(vector, 0))
          prefetch_to_l2(start + Tile::distance(row, vector, Layout::kRow, Layout::kColumn));
    }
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

private:
  Vector<T> vectors[kRows][kVectors];
};

// Loads what is the same in every row.
template <class Layout, class Tile, class T>
TE_DEVICE auto load(const Tile &tile, const T *buffer) {
  Packed<Tile, Layout, T> packed;
  packed.fetch(tile, buffer + Layout::start(tile), 0);
  return packed.widened();
}

// Loads a matrix step by step. The first step is on its way once the reader exists. With a
// prefetch distance, the next one waits in registers, and those beyond it in L2.
template <class Tile, class Layout, class T>
class Reader {
public:
  TE_DEVICE Reader(const Tile &tile, const T *buffer)
      : tile(tile), start(buffer + Layout::start(tile)) {
    next.fetch(tile, start, 0);
    if constexpr (kUsesL2) {
      TE_UNROLL
      for (int step = 1; step < Tile::kPrefetch; ++step)
        next.prefetch(tile, start, step);
    }
  }

  TE_DEVICE auto read(int step) {
    if (Tile::kPrefetch == 0 && step > 0)
      next.fetch(tile, start, step);
    Packed<Tile, Layout, T> present = next;
    if constexpr (Tile::kPrefetch > 0 && Tile::kBand != Tile::kStepRows)
      next.fetch(tile, start, step + 1);
    if constexpr (kUsesL2)
      next.prefetch(tile, start, step + Tile::kPrefetch);
    return present.widened();
  }

private:
  static constexpr bool kUsesL2 = Tile::kPrefetch > 1 && Layout::kColumn == 1;

  const Tile &tile;
  const T *start;
  Packed<Tile, Layout, T> next;
};

} // namespace te
