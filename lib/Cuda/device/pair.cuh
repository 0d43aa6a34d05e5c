// te_kernel.pair, by the cheapest exchange that the layout allows.

#pragma once

#include "tile.cuh"

namespace te {

template <int Distance, int Span>
TE_DEVICE int partner_of(int column) {
  if (column >= Span)
    return column;
  return column % (2 * Distance) < Distance ? column + Distance : column - Distance;
}

template <int Distance, int Span, class Memory, class Tile, class Value>
TE_DEVICE typename Tile::Full pair(const Tile &tile, const Value &value) {
  constexpr int kColumns = Tile::kVectors * kVector;
  typename Tile::Full result;
  TE_UNROLL
  for (int row = 0; row < Tile::kRows; ++row) {
    if constexpr (kVector % (2 * Distance) == 0) {
      TE_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        bool moves =
            Span == Tile::kRun || tile.column_in_run(column / kVector) + column % kVector < Span;
        result.values[row][column] =
            moves ? value.at(row, column ^ Distance) : value.at(row, column);
      }
    } else if constexpr (Distance % kVector == 0 && Tile::kLanes <= kWarp && Tile::kVectors == 1) {
      int first_lane = thread_index() % kWarp - tile.lane;
      int partner = first_lane + partner_of<Distance, Span>(tile.column_in_run(0)) / kVector;
      TE_UNROLL
      for (int column = 0; column < kColumns; ++column)
        result.values[row][column] = shuffle(value.at(row, column), partner);
    } else {
      float *run = Memory::template array<float, Tile::kGroups * Tile::kSlots>() +
                   tile.group * Tile::kSlots + tile.run * Tile::kRunSlots;
      TE_UNROLL
      for (int vector = 0; vector < Tile::kVectors; ++vector)
        *reinterpret_cast<Vector<float> *>(run + tile.column_in_run(vector)) =
            value.template narrowed<float>(row, vector);
      sync_block();
      TE_UNROLL
      for (int column = 0; column < kColumns; ++column)
        result.values[row][column] = run[partner_of<Distance, Span>(
            tile.column_in_run(column / kVector) + column % kVector)];
      sync_block();
    }
  }
  return result;
}

} // namespace te
