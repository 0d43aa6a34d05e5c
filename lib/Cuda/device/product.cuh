// What a generated GEMM computes, the order of its tiles, and how sections read them.
//
// `Gemm` is a struct of the kernel: the element types A, B and Result, kScaling, kSplit, kHasBias,
// its Panels, and the fields of #te_kernel.tiling.

#pragma once

#include "tile.cuh"

namespace te {

constexpr int kTileRows = 128;
// A stage holds this much of each row of both operands, which is one block of FP8 codes.
constexpr int kStageDepthBytes = 128;

// The scales of `a` and `b`: none, one each, 1 x 128 and 128 x 128, or 1 x 128 for both.
enum class Scaling { none, tensor, rows_by_blocks, rows_by_rows };

// For 1 x 128 scales the entry of (row, block) is at row + block * pitch, and for 128 x 128 scales
// at row / 128 * pitch + block. Four divides the pitch.
struct Scales {
  const float *data;
  int pitch;
};

// The product is `rows` by `columns`, and each element is a sum of `depth` terms.
template <class Gemm>
struct Problem {
  int rows, columns, depth;
  Scales a_scales, b_scales;
  const typename Gemm::Result *bias;
};

// The columns of the product that one section reads, from `First` on. With `Second` it reads as
// many from there too, and each of its tiles is made of a half from either range.
template <int Columns, int First, int Second = -1>
struct Panel {
  static constexpr int kColumns = Columns, kFirst = First, kSecond = Second;
};

// A tile of the product.
struct Place {
  int row;
  int panel;
  // Where the tile starts in its section, and how many of the section's columns it serves.
  int column, width;
  // The product's column, which is the row of `b`, at which each half of the tile starts.
  int halves[2];
};

template <int TileColumns, class Panel, class... Rest>
struct Panels {
  static constexpr int kWidth = Panel::kSecond < 0 ? TileColumns : TileColumns / 2;
  static constexpr int kTiles = (Panel::kColumns + kWidth - 1) / kWidth;
  static constexpr int kAcross = (kTiles + ... + Panels<TileColumns, Rest>::kTiles);

  static TE_DEVICE Place locate(int row, int across, int panel = 0) {
    if constexpr (sizeof...(Rest) > 0)
      if (across >= kTiles)
        return Panels<TileColumns, Rest...>::locate(row, across - kTiles, panel + 1);
    int column = across * kWidth, first = Panel::kFirst + column;
    int second = Panel::kSecond < 0 ? first + TileColumns / 2 : Panel::kSecond + column;
    return {row, panel, column, kWidth, {first, second}};
  }
};

// Calls `visit` with each tile of this block. The blocks of a cluster take tiles one below the
// other, which share their part of `b`. Clusters go down a stripe of kStripe rows before they move
// across, so that the stripe of `a` stays in L2, and every other stripe runs backwards to find the
// last columns of `b` still there.
template <class Gemm, class Visit>
TE_DEVICE void for_each_tile(int rows, Visit visit) {
  constexpr u32 kAcross = Gemm::Panels::kAcross;
  constexpr u32 kClusterRows = Gemm::kCluster * kTileRows, kStripe = Gemm::kStripe / kClusterRows;
  const u32 down = (u32(rows) + kClusterRows - 1) / kClusterRows;
  TE_NO_UNROLL
  for (u32 index = block_index() / Gemm::kCluster; index < down * kAcross;
       index += block_count() / Gemm::kCluster) {
    u32 stripe = index / (kStripe * kAcross), inside = index % (kStripe * kAcross);
    u32 left = down - stripe * kStripe, height = left < kStripe ? left : kStripe;
    u32 across = stripe % 2 ? kAcross - 1 - inside / height : inside / height;
    u32 row = (stripe * kStripe + inside % height) * kClusterRows +
              block_index() % Gemm::kCluster * kTileRows;
    visit(Gemm::Panels::locate(int(row), int(across)));
  }
}

// A finished tile in shared memory, rounded to the product's type.
template <class Gemm>
struct Product : Place {
  using Element = typename Gemm::Result;
  static constexpr int kRowBytes = Gemm::kTileColumns * int(sizeof(Element));
  static constexpr int kBytes = kTileRows * kRowBytes;
  // The memory of the sections' primitives comes first.
  static constexpr int kOffset = (Gemm::kEpilogueBytes + 127) / 128 * 128;

  // Swizzled, so that eight rows of a vector lie in different banks, as eight vectors of a row do.
  static TE_DEVICE u32 position(u32 row, u32 vector) {
    return kOffset + row * kRowBytes + (vector ^ row % 8) * u32(sizeof(Vector<Element>));
  }

  // Runs the section of panel `Index` for each of its blocks that lies in this tile.
  template <int Index, class Tile, class Body>
  TE_DEVICE void for_each_block(i64 rows, Body body) const {
    static_assert(kTileRows % Tile::kBand == 0 && Tile::kRun == Tile::kRunSlots &&
                  Tile::kThreads == Gemm::kEpilogueThreads && !Tile::kReversed);
    if (panel != Index)
      return;
    const u32 across = width / Tile::kWidth;
    TE_NO_UNROLL
    for (u32 index = 0; index < kTileRows / Tile::kBand * across; ++index) {
      u32 band = row / Tile::kBand + index / across, run = column / Tile::kWidth + index % across;
      if (i64(band) * Tile::kBand >= rows || run >= Tile::kTilesAcross)
        continue;
      body(band * Tile::kTilesAcross + run);
      if constexpr (Gemm::kEpilogueBytes > 0)
        sync_block();
    }
  }
};

// Runs a section that does not read the product, with its blocks shared out among the grid's.
template <class Body>
TE_DEVICE void for_each_block(i64 blocks, Body body) {
  TE_NO_UNROLL
  for (u32 block = block_index(); block < blocks; block += block_count()) {
    body(block);
    sync_block();
  }
}

// te_kernel.product, for the first range of columns of a panel (`Part` 0) or for its second.
template <int Part, class Gemm, class Tile>
TE_DEVICE typename Tile::Full read_product(const Product<Gemm> &product, const Tile &tile,
                                           int step) {
  using Stored = Vector<typename Gemm::Result>;
  typename Tile::Full result;
  TE_UNROLL
  for (int row = 0; row < Tile::kRows; ++row) {
    TE_UNROLL
    for (int vector = 0; vector < Tile::kVectors; ++vector) {
      u32 in_row = u32(tile.first_row) % kTileRows + tile.row(step, row);
      u32 column = Part * Gemm::kTileColumns / 2 + u32(tile.first_column) - product.column +
                   tile.column(vector);
      Stored stored = {};
      if (tile.has_row(step, row))
        stored = *reinterpret_cast<const Stored *>(shared_memory() +
                                                   product.position(in_row, column / kVector));
      TE_UNROLL
      for (int element = 0; element < kVector; ++element)
        result.values[row][vector * kVector + element] =
            tile.has_column(vector, element) ? stored.widened(element) : 0.0f;
    }
  }
  return result;
}

} // namespace te
