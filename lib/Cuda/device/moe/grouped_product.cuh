// A grouped GEMM for any target, type and size, without tensor cores. A CTA sums one tile of the
// result in FP32, in the order of k.

#pragma once

#include "tile/groups.cuh"

namespace te {

constexpr int kPlainRows = kGroupTileRows, kPlainColumns = 64, kPlainK = 16, kPlainSide = 16;

// One group of an operand. `Layout` lists the fields below.
template <class Layout, class Element, class Scale>
struct PlainFactor {
  enum Field {
    kColumnwise,
    kColumns,
    kRowStride,
    kColumnStride,
    // Rows from one group to the next if they are stacked, and otherwise zero.
    kGroupRows,
    // Whether it is codes that lie as grouped values do.
    kQuantized,
    // Zero if a group has one scale.
    kBlockRows,
    kBlockColumns,
    kScaleRowStride,
    kScaleColumnStride,
  };
  static TE_DEVICE i64 get(Field field) { return Layout::at(field); }

  TE_DEVICE PlainFactor(const Element *values, const Scale *scales, int number, const Group &group)
      : values(values), scales(scales), number(number),
        first_row(get(kGroupRows)   ? number * get(kGroupRows)
                  : get(kQuantized) ? i64(group.first_tile) * kGroupTileRows
                                    : group.first_row) {}

  TE_DEVICE float group_scale() const {
    return get(kQuantized) && !get(kBlockRows) ? widen(scales[number]) : 1.0f;
  }

  TE_DEVICE float element(i64 line, i64 k) const {
    const i64 row = first_row + (get(kColumnwise) ? k : line);
    const i64 column = get(kColumnwise) ? line : k;
    const float value =
        widen(element_at(values, row * get(kRowStride) + column * get(kColumnStride)));
    const i64 height = get(kBlockRows), width = get(kBlockColumns);
    if (height == 0 || width == 0)
      return value;
    return value * widen(scales[row / height * get(kScaleRowStride) +
                                column / width * get(kScaleColumnStride)]);
  }

  // Fills `stage`, which is [kPlainK][Lines + 1], with zeros beyond the ends.
  template <int Lines>
  TE_DEVICE void stage(float *stage, i64 first_line, i64 lines, i64 first_k, i64 k) const {
    const bool along_k = get(get(kColumnwise) ? kRowStride : kColumnStride) == 1;
    for (int index = thread_index(); index < Lines * kPlainK; index += kPlainSide * kPlainSide) {
      const int line = along_k ? index / kPlainK : index % Lines;
      const int step = along_k ? index % kPlainK : index / Lines;
      const bool is_live = first_line + line < lines && first_k + step < k;
      stage[step * (Lines + 1) + line] =
          is_live ? element(first_line + line, first_k + step) : 0.0f;
    }
  }

  const Element *values;
  const Scale *scales;
  int number;
  i64 first_row;
};

// Absent scales, biases and alphas are not read. For FP4, `alphas` has the amaxes of lhs.
template <int Count, bool IsWgrad, i64 Width, class LhsLayout, class RhsLayout, bool HasBias,
          bool HasAlpha, class Lhs, class LhsScale, class Rhs, class RhsScale, class Bias,
          class Alpha, class Amax, class Result>
TE_DEVICE void grouped_product(u32 cta, const i32 *table, const Lhs *lhs_values,
                               const LhsScale *lhs_scales, const Rhs *rhs_values,
                               const RhsScale *rhs_scales, const Bias *bias, const Alpha *alphas,
                               const Amax *rhs_amaxes, Result *result, i64 rows) {
  using LhsFactor = PlainFactor<LhsLayout, Lhs, LhsScale>;
  constexpr u32 kAcross = u32((Width + kPlainColumns - 1) / kPlainColumns);
  constexpr int kOwnRows = kPlainRows / kPlainSide, kOwnColumns = kPlainColumns / kPlainSide;
  const TableGroups<Count> groups{table, rows};
  const i64 lhs_columns = LhsFactor::get(LhsFactor::kColumns);
  const i64 first_column = i64(cta % kAcross) * kPlainColumns;

  // A wgrad's tiles are those of a matrix for each group, with a row for each column of lhs.
  GroupTile tile = IsWgrad ? EqualGroups<Count>{Count * lhs_columns}.tile(cta / kAcross)
                           : groups.tile(cta / kAcross);
  if (tile.height == 0)
    return;
  const bool has_group = tile.group != kNoGroup;
  const Group group = has_group ? groups.group(tile.group) : Group{};
  const LhsFactor lhs(lhs_values, lhs_scales, tile.group, group);
  const PlainFactor<RhsLayout, Rhs, RhsScale> rhs(rhs_values, rhs_scales, tile.group, group);
  const i64 k = IsWgrad ? group.rows : has_group ? lhs_columns : 0;

  float *lhs_stage = reinterpret_cast<float *>(shared_memory());
  float *rhs_stage = lhs_stage + kPlainK * (kPlainRows + 1);
  const int down = thread_index() / kPlainSide, across = thread_index() % kPlainSide;
  float acc[kOwnRows][kOwnColumns] = {};
  for (i64 first = 0; first < k; first += kPlainK) {
    lhs.template stage<kPlainRows>(lhs_stage, tile.row_in_group, tile.row_in_group + tile.height,
                                   first, k);
    rhs.template stage<kPlainColumns>(rhs_stage, first_column, Width, first, k);
    sync_cta();
    for (int step = 0; step < kPlainK; ++step) {
      const float *left = lhs_stage + step * (kPlainRows + 1) + down;
      const float *right = rhs_stage + step * (kPlainColumns + 1) + across;
      TE_UNROLL
      for (int row = 0; row < kOwnRows; ++row) {
        TE_UNROLL
        for (int column = 0; column < kOwnColumns; ++column)
          acc[row][column] =
              fmaf(left[row * kPlainSide], right[column * kPlainSide], acc[row][column]);
      }
    }
    sync_cta();
  }

  // The scales of a group without rows may hold anything.
  constexpr bool kIsFp4 = is_same<Lhs, e2m1>;
  const float alpha = k == 0 ? 0.0f
                      : kIsFp4
                          ? global_scale(widen(alphas[tile.group]), widen(rhs_amaxes[tile.group]))
                      : HasAlpha ? widen(alphas[tile.group])
                                 : lhs.group_scale() * rhs.group_scale();
  TE_UNROLL
  for (int own_column = 0; own_column < kOwnColumns; ++own_column) {
    const i64 column = first_column + own_column * kPlainSide + across;
    if (column >= Width)
      continue;
    const float offset = HasBias && has_group ? widen(bias[tile.group * Width + column]) : 0.0f;
    TE_UNROLL
    for (int own_row = 0; own_row < kOwnRows; ++own_row)
      if (const int row = own_row * kPlainSide + down; row < tile.height)
        result[(i64(tile.first_row) + row) * Width + column] =
            narrow<Result>(acc[own_row][own_column] * alpha + offset);
  }
}

} // namespace te
