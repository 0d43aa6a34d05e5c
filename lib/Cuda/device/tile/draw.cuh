// te_kernel.random: the bits of random.cuh for each element of a fragment.

#pragma once

#include "core/random.cuh"
#include "tile/tile.cuh"

namespace te {

// The tile program starts at `Row` and `Column` of the tensor that the bits are for.
template <i64 Row, i64 Column, class Tile>
TE_DEVICE typename Tile::Full draw(const Tile &tile, int step, const RandomBits &bits) {
  typename Tile::Full result;
  TE_UNROLL
  for (int row = 0; row < Tile::kRowsPerThread; ++row) {
    TE_UNROLL
    for (int vector = 0; vector < Tile::kVectors; ++vector) {
      u32 tensor_row = u32(Row + tile.first_row + tile.row(step, row));
      u32 first = u32(Column + tile.first_column + tile.column(vector));
      float *target = result.values[row] + vector * kVector;
      if constexpr (Column % kVector == 0 && Tile::kAlignedVectors) {
        auto eight = bits.eight(tensor_row, first / kVector);
        TE_UNROLL
        for (int element = 0; element < kVector; ++element)
          target[element] = float(eight.element(element).bits);
      } else {
        TE_UNROLL
        for (int element = 0; element < kVector; ++element)
          target[element] = float(bits.one(tensor_row, first + element));
      }
    }
  }
  return result;
}

} // namespace te
