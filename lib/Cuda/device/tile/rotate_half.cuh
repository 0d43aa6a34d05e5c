// te_kernel.rotate_half, by the cheapest exchange that the layout allows.

#pragma once

#include "tile/tile.cuh"

namespace te {

// From a column of a segment to its partner.
template <int Distance, int Span, int Segment>
TE_DEVICE int reach(u32 column) {
  u32 position = column % Segment;
  if (Span != Segment && position >= Span)
    return 0;
  return position % (2 * Distance) < Distance ? Distance : -Distance;
}

template <int Distance, int Span, int Segment, class Memory, class Tile, class Value>
TE_DEVICE typename Tile::Full rotate_half(const Tile &tile, const Value &value) {
  constexpr int kColumns = Tile::kVectors * kVector, kTurn = Tile::kThreadsPerRow * kVector;
  auto reach_of = [&](int column) {
    return reach<Distance, Span, Segment>(tile.column_in_segment(column / kVector) +
                                          column % kVector);
  };
  auto with_sign = [](float partner, int reach) { return reach > 0 ? -partner : partner; };
  typename Tile::Full result;
  TE_UNROLL
  for (int row = 0; row < Tile::kRowsPerThread; ++row) {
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
        int away = reach<Distance, Span, Segment>(column / kVector * kTurn) / Tile::kThreadsPerRow;
        target[column] = with_sign(value.at(row, column + away), away);
      }
    } else if constexpr (Distance % kVector == 0 && Tile::kThreadsPerRow <= kWarp &&
                         (kTurn % Segment == 0 ||
                          (kTurn >= Tile::kSegmentColumns && Tile::kSegmentColumns == Segment))) {
      int away = tile.column_in_segment(0) < Tile::kSegmentColumns ? reach_of(0) : 0;
      TE_UNROLL
      for (int column = 0; column < kColumns; ++column)
        target[column] = with_sign(
            shuffle(value.at(row, column), thread_index() % kWarp + away / kVector), away);
    } else {
      float *staged = Memory::template array<float, Tile::kRowTeams * Tile::kSlots>() +
                      tile.team * Tile::kSlots + tile.segment * Tile::kSegmentSlots;
      TE_UNROLL
      for (int vector = 0; vector < Tile::kVectors; ++vector)
        *reinterpret_cast<Vector<float> *>(staged + tile.column_in_segment(vector)) =
            value.template narrowed<float>(row, vector);
      sync_cta();
      TE_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        int position = tile.column_in_segment(column / kVector) + column % kVector;
        int away = position < Tile::kSegmentColumns ? reach_of(column) : 0;
        target[column] = with_sign(staged[position + away], away);
      }
      sync_cta();
    }
  }
  return result;
}

} // namespace te
