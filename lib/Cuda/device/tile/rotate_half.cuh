// te_kernel.rotate_half, by the cheapest exchange that the layout allows.

#pragma once

#include "tile/tile.cuh"

namespace te {

// From a column of a run to its partner.
template <int Distance, int Span, int Segment>
TE_DEVICE int reach(u32 column) {
  u32 position = column % Segment;
  if (Span != Segment && position >= Span)
    return 0;
  return position % (2 * Distance) < Distance ? Distance : -Distance;
}

template <int Distance, int Span, int Segment, class Memory, class Tile, class Value>
TE_DEVICE typename Tile::Full rotate_half(const Tile &tile, const Value &value) {
  constexpr int kColumns = Tile::kVectors * kVector, kTurn = Tile::kLanes * kVector;
  auto reach_of = [&](int column) {
    return reach<Distance, Span, Segment>(tile.column_in_run(column / kVector) + column % kVector);
  };
  auto with_sign = [](float partner, int reach) { return reach > 0 ? -partner : partner; };
  typename Tile::Full result;
  TE_UNROLL
  for (int row = 0; row < Tile::kRows; ++row) {
    float *target = result.values[row];
    if constexpr (kVector % (2 * Distance) == 0) {
      TE_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        float partner = with_sign(value.at(row, column ^ Distance), column & Distance ? -1 : 1);
        target[column] = reach_of(column) != 0 ? partner : value.at(row, column);
      }
    } else if constexpr (Distance % kTurn == 0 && Segment % kTurn == 0) {
      TE_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        int away = reach<Distance, Span, Segment>(column / kVector * kTurn) / Tile::kLanes;
        target[column] = with_sign(value.at(row, column + away), away);
      }
    } else if constexpr (Distance % kVector == 0 && Tile::kLanes <= kWarp &&
                         (kTurn % Segment == 0 || (kTurn >= Tile::kRun && Tile::kRun == Segment))) {
      int away = tile.column_in_run(0) < Tile::kRun ? reach_of(0) : 0;
      TE_UNROLL
      for (int column = 0; column < kColumns; ++column)
        target[column] = with_sign(
            shuffle(value.at(row, column), thread_index() % kWarp + away / kVector), away);
    } else {
      float *run = Memory::template array<float, Tile::kGroups * Tile::kSlots>() +
                   tile.group * Tile::kSlots + tile.run * Tile::kRunSlots;
      TE_UNROLL
      for (int vector = 0; vector < Tile::kVectors; ++vector)
        *reinterpret_cast<Vector<float> *>(run + tile.column_in_run(vector)) =
            value.template narrowed<float>(row, vector);
      sync_cta();
      TE_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        int position = tile.column_in_run(column / kVector) + column % kVector;
        int away = position < Tile::kRun ? reach_of(column) : 0;
        target[column] = with_sign(run[position + away], away);
      }
      sync_cta();
    }
  }
  return result;
}

} // namespace te
