// What a generated GEMM computes, and the order of its tiles.
//
// `Gemm` is a struct of the kernel: the element types A, B, Bias and Result, its Panels, and the
// attributes of te_kernel.mainloop and #te_kernel.tiling.

#pragma once

#include "core/math.cuh"
#include "tile/groups.cuh"

namespace te {

constexpr int kGemmTileRows = kGroupTileRows;
// A stage holds this much of each row of both operands, which is one block of FP8 codes.
constexpr int kStageKBytes = 128;

// The scales of `a` and `b`: none, one each, 1 x 128 and 128 x 128, or 1 x 128 for both. Only
// mma_sync.cuh takes the last two, and under nvfp4 it finds the amaxes in the problem's Scales.
enum class Scaling { none, tensor, rows_by_blocks, rows_by_rows, mxfp8, nvfp4 };

// The dimension that groups divide.
enum class Grouping { none, rows, k };

// For 1 x 128 scales the entry of (row, k_block) is at row + k_block * pitch, and for 128 x 128
// scales at row / 128 * pitch + k_block. Four divides the pitch.
struct Scales {
  const float *data;
  int pitch, group_stride;
};

// The product is `rows` by `columns`, and each element is a sum of `k` terms. Groups along
// k have such a product each.
template <class Gemm>
struct Problem {
  int rows, columns, k;
  Scales a_scales, b_scales;
  const typename Gemm::Bias *bias;
  const float *alpha;
  const i32 *table;
  // Of tile_queue.cuh.
  i32 *counter;
  // In a rehearsal, the scales of the groups' slots.
  const float *rehearsed = nullptr;

  // One expert that gets its first token must not cost a pass over all the others.
  TE_DEVICE bool skips(int group) const { return rehearsed && !math::is_cold(rehearsed[group], 0); }

  TE_DEVICE TableGroups<Gemm::kGroups> groups() const {
    return {table, Gemm::kGrouping == Grouping::rows ? rows : k};
  }

  TE_DEVICE typename Gemm::Bias bias_at(int group, int column) const {
    return Gemm::kHasBias && group != kNoGroup && column < columns ? bias[group * columns + column]
                                                                   : typename Gemm::Bias{};
  }

  // What multiplies a group's finished sums.
  TE_DEVICE float factor(int group) const {
    if constexpr (Gemm::kScaling == Scaling::tensor)
      return a_scales.data[group] * b_scales.data[group];
    else
      return Gemm::kHasAlpha ? alpha[group] : 1.0f;
  }
};

// The columns of the product that one tile program reads, from `First` on. With `Second` it reads
// as many from there too, and each of its tiles is made of a half from either range.
template <int Columns, int First, int Second = -1>
struct Panel {
  static constexpr int kColumns = Columns, kFirst = First, kSecond = Second;
};

// The columns of a tile.
struct Across {
  int panel;
  // Where the tile starts in its tile program, and how many of the tile program's columns it
  // serves.
  int column, width;
  // The product's column, which is the row of `b`, at which each half of the tile starts.
  int halves[2];
};

// The rows of a tile, and the terms of its sums.
struct Down {
  // As tile programs count rows, with each group from a multiple of 128 on, and as `a` does.
  int row, a_row;
  // How many of the rows exist; none or fewer for a tile that only fills up its cluster.
  int height;
  // Rows of no group have no terms.
  int group;
  int first_k, k;
  // Whether all tiles of the cluster have the same `b`.
  bool shares_b;
};

struct WorkTile : Down, Across {};

template <int TileColumns, class Panel, class... Rest>
struct Panels {
  static constexpr int kWidth = Panel::kSecond < 0 ? TileColumns : TileColumns / 2;
  static constexpr int kTiles = (Panel::kColumns + kWidth - 1) / kWidth;
  static constexpr int kAcross = (kTiles + ... + Panels<TileColumns, Rest>::kTiles);

  static TE_DEVICE Across locate(int across, int panel = 0) {
    if constexpr (sizeof...(Rest) > 0)
      if (across >= kTiles)
        return Panels<TileColumns, Rest...>::locate(across - kTiles, panel + 1);
    int column = across * kWidth, first = Panel::kFirst + column;
    int second = Panel::kSecond < 0 ? first + TileColumns / 2 : Panel::kSecond + column;
    return {panel, column, kWidth, {first, second}};
  }
};

// Cuts the rows into strips with a tile for each CTA of a cluster. The tiles of a strip have
// equally many terms, since their CTAs share a ring of stages.
template <class Gemm>
class Strips {
public:
  TE_DEVICE explicit Strips(const Problem<Gemm> &problem) : problem(problem) {}

  // Groups along k have so many each.
  TE_DEVICE u32 count() const {
    if constexpr (Gemm::kGrouping == Grouping::rows) {
      const u32 grouped = problem.groups().grouped_tiles();
      return strips_of(grouped) + strips_of(problem.groups().all_tiles() - grouped);
    } else {
      return strips_of(tiles());
    }
  }

  TE_DEVICE Down locate(u32 strip, int group) const {
    const u32 tile = strip * Gemm::kCluster + cta_index() % Gemm::kCluster;
    const int row = int(tile) * kGemmTileRows;
    if constexpr (Gemm::kGrouping == Grouping::rows) {
      return locate_in_table(tile);
    } else if constexpr (Gemm::kGrouping == Grouping::k) {
      const Group range = problem.groups().group(group);
      return {.row = group * int(tiles()) * kGemmTileRows + row,
              .a_row = row,
              .height = problem.rows - row,
              .group = group,
              .first_k = kPadded ? int(range.first_tile) * kGemmTileRows : int(range.first_row),
              .k = int(range.rows),
              .shares_b = true};
    } else {
      return {row, row, problem.rows - row, 0, 0, problem.k, true};
    }
  }

private:
  // Codes lie with each group from a multiple of 128 rows on, and floats as the caller has them.
  static constexpr bool kPadded = Gemm::kScaling != Scaling::none;

  static TE_DEVICE u32 strips_of(u32 tiles) {
    return (tiles + Gemm::kCluster - 1) / Gemm::kCluster;
  }
  TE_DEVICE u32 tiles() const { return (u32(problem.rows) + kGemmTileRows - 1) / kGemmTileRows; }

  // The tiles of no group come last, and start a strip of their own.
  TE_DEVICE Down locate_in_table(u32 tile) const {
    const auto groups = problem.groups();
    const u32 grouped = groups.grouped_tiles(), filled = strips_of(grouped) * Gemm::kCluster;
    if (tile >= filled) {
      tile -= filled - grouped;
      const int height = tile < groups.all_tiles() ? int(groups.tile(tile).height) : 0;
      return {int(tile) * kGemmTileRows, 0, height, kNoGroup, 0, 0, true};
    }
    auto at = [&](u32 index) { return groups.tile(index < grouped ? index : grouped - 1); };
    const GroupTile own = at(tile);
    const int neighbour = at(tile ^ (Gemm::kCluster - 1)).group;
    const bool is_skipped = problem.skips(own.group) && problem.skips(neighbour);
    return {.row = int(tile) * kGemmTileRows,
            .a_row = kPadded ? int(tile) * kGemmTileRows : int(own.first_row),
            .height = tile < grouped && !is_skipped ? int(own.height) : 0,
            .group = own.group,
            .first_k = 0,
            .k = is_skipped ? 0 : problem.k,
            .shares_b = neighbour == own.group};
  }

  const Problem<Gemm> &problem;
};

// Numbers the work of the clusters. They go down a raster group of kRasterGroup rows before they
// move across, so that the raster group of `a` stays in L2, and every other raster group runs
// backwards to find the last columns of `b` still there.
template <class Gemm>
class TileOrder {
public:
  TE_DEVICE explicit TileOrder(const Problem<Gemm> &problem)
      : strips(problem), down(strips.count()) {}

  TE_DEVICE u32 count() const { return kProducts * down * kAcross; }

  // This CTA's tile.
  TE_DEVICE WorkTile locate(u32 number) const {
    u32 product = kProducts > 1 ? number / (down * kAcross) : 0;
    u32 index = number - product * down * kAcross;
    u32 raster_group = index / (kRasterGroup * kAcross), inside = index % (kRasterGroup * kAcross);
    u32 left = down - raster_group * kRasterGroup,
        height = left < kRasterGroup ? left : kRasterGroup;
    u32 across = raster_group % 2 ? kAcross - 1 - inside / height : inside / height;
    return {strips.locate(raster_group * kRasterGroup + inside % height, int(product)),
            Gemm::Panels::locate(int(across))};
  }

private:
  static constexpr u32 kAcross = Gemm::Panels::kAcross;
  static constexpr u32 kRasterGroup = Gemm::kRasterGroup / (Gemm::kCluster * kGemmTileRows);
  static constexpr u32 kProducts = Gemm::kGrouping == Grouping::k ? Gemm::kGroups : 1;

  const Strips<Gemm> strips;
  const u32 down;
};

} // namespace te
