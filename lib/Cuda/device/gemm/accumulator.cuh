// How the tile programs of a generated GEMM read its tiles.

#pragma once

#include "gemm/problem.cuh"

namespace te {

// Returns when the CTA's tile of this turn is finished.
template <class Gemm>
TE_DEVICE void await_tile(u32 turn);

// Lets the next tile replace this one, once all threads of the epilogue have called it.
template <class Gemm>
TE_DEVICE void release_tile();

// A finished tile in shared memory, rounded to the product's type.
template <class Gemm>
struct Accumulator : WorkTile {
  using Element = typename Gemm::Result;
  // With a vector to spare, the eight rows that math warps store at once lie in different banks.
  static constexpr int kRowBytes = (Gemm::kTileColumns + kVector) * int(sizeof(Element));
  static constexpr int kBytes = kGemmTileRows * kRowBytes;
  // The memory of the tile programs' primitives comes first.
  static constexpr int kOffset = (Gemm::kEpilogueBytes + 127) / 128 * 128;

  static TE_DEVICE u32 position(u32 row, u32 column) {
    return kOffset + row * kRowBytes + column * u32(sizeof(Element));
  }

  // Where a tile program's tile starts, in a panel's first range of columns (`Part` 0) or its
  // second.
  template <int Part, class Tile>
  TE_DEVICE u32 offset_of(const Tile &tile) const {
    return position(tile.row_tile * Tile::kTileRows % kGemmTileRows,
                    Part * Gemm::kTileColumns / 2 + u32(tile.first_column) - column);
  }

  // Runs the tile program of panel `Index` for each of its CTAs that lies in this tile.
  template <int Index, class Tile, bool Grouped, class Body>
  TE_DEVICE void for_each_cta(Body body) const {
    static_assert(kGemmTileRows % Tile::kTileRows == 0 &&
                  Tile::kSegmentColumns == Tile::kSegmentSlots &&
                  Tile::kThreads == Gemm::kEpilogueThreads && !Tile::kReversed);
    if (panel != Index || height <= 0)
      return;
    const u32 across = width / Tile::kWidth, ctas = kGemmTileRows / Tile::kTileRows * across;
    TE_NO_UNROLL
    for (u32 index = 0; index < ctas; ++index) {
      u32 row_tile = index / across, column_tile = column / Tile::kWidth + index % across;
      // A grouped tile program has padding to write in the row tiles below its last row.
      bool is_below = !Grouped && int(row_tile) * Tile::kTileRows >= height;
      if (is_below || column_tile >= Tile::kTilesAcross)
        continue;
      is_last_cta = index + 1 == ctas;
      body((row / Tile::kTileRows + row_tile) * Tile::kTilesAcross + column_tile);
      if constexpr (Gemm::kEpilogueBytes > 0)
        sync_cta();
    }
  }

  // Called once a tile program has asked for its other inputs, so that it waits for all at once.
  TE_DEVICE void start_reading() const {
    if (!has_arrived)
      await_tile<Gemm>(turn);
    has_arrived = true;
  }

  // Called after a tile program's steps, so that the next tile arrives while it finishes.
  TE_DEVICE void finish_reading() const {
    if (is_last_cta)
      release();
  }

  TE_DEVICE void release() const {
    start_reading();
    if (!is_released)
      release_tile<Gemm>();
    is_released = true;
  }

  u32 turn = 0;
  mutable bool has_arrived = false, is_last_cta = false, is_released = false;
};

// Runs a tile program that does not read the product, with its CTAs shared out among the grid's.
template <class Body>
TE_DEVICE void for_each_cta(i64 ctas, Body body) {
  TE_NO_UNROLL
  for (u32 cta = cta_index(); cta < ctas; cta += cta_count()) {
    body(cta);
    sync_cta();
  }
}

// te_kernel.accumulator.
template <int Part, class Gemm, class Tile>
TE_DEVICE typename Tile::Full read_accumulator(const Accumulator<Gemm> &accumulator,
                                               const Tile &tile, int step) {
  using Stored = Vector<typename Gemm::Result>;
  const u8 *first = shared_memory() + accumulator.template offset_of<Part>(tile);
  typename Tile::Full result;
  TE_UNROLL
  for (int row = 0; row < Tile::kRowsPerThread; ++row) {
    TE_UNROLL
    for (int vector = 0; vector < Tile::kVectors; ++vector) {
      Stored stored = {};
      if (tile.has_row(step, row))
        stored =
            *reinterpret_cast<const Stored *>(first + tile.row(step, row) * accumulator.kRowBytes +
                                              tile.column(vector) * sizeof(Stored) / kVector);
      TE_UNROLL
      for (int element = 0; element < kVector; ++element)
        result.values[row][vector * kVector + element] =
            tile.has_column(vector, element) ? stored.widened(element) : 0.0f;
    }
  }
  return result;
}

// Starts to copy rows from shared memory, or to add them to those at `target`. That is done before
// the next tile replaces them.
template <bool Adds, class T>
TE_DEVICE void send_rows(T *target, i64 target_pitch, u32 source, u32 source_pitch, int rows,
                         u32 bytes);

// A te_kernel.store of the product as it is, in aligned rows. It takes no registers or steps.
template <int Part, class Layout, bool Adds = false, class Gemm, class Tile>
TE_DEVICE void store_accumulator(const Accumulator<Gemm> &accumulator, const Tile &tile,
                                 typename Gemm::Result *buffer) {
  const i64 left = Tile::kColumns - tile.first_column;
  buffer += Layout::kOffset + tile.first_row * Layout::kPitch + tile.first_column;
  send_rows<Adds>(buffer, Layout::kPitch, accumulator.template offset_of<Part>(tile),
                  accumulator.kRowBytes, tile.height,
                  u32(left < Tile::kWidth ? left : Tile::kWidth) * u32(sizeof(*buffer)));
}

// The same of `adds ? buffer + product : product`. Each element gets one addition in a launch, so
// the result does not depend on their order.
template <int Part, class Layout, class Uniform, class Gemm, class Tile>
TE_DEVICE void add_accumulator_if(const Uniform &adds, const Accumulator<Gemm> &accumulator,
                                  const Tile &tile, typename Gemm::Result *buffer) {
  if (to_bits(adds.at(0, 0)))
    store_accumulator<Part, Layout, true>(accumulator, tile, buffer);
  else
    store_accumulator<Part, Layout>(accumulator, tile, buffer);
}

} // namespace te
