// Sums and maxima along rows, down columns and over everything. Each has a fixed order.

#pragma once

#include "tile/tile.cuh"

namespace te {

struct Sum {
  static TE_DEVICE float identity() { return 0; }
  // Adding to -0 changes nothing, so the compiler drops it.
  static TE_DEVICE float start() { return -0.0f; }
  static TE_DEVICE float combine(float a, float b) { return a + b; }
};

struct Max {
  static TE_DEVICE float identity() { return from_bits(0xFF800000u); }
  static TE_DEVICE float start() { return identity(); }
  static TE_DEVICE float combine(float a, float b) { return max_or_nan(a, b); }
};

// Over this thread's part of each segment.
template <class Op, class Tile, class Value>
TE_DEVICE typename Tile::PerRow reduce_in_thread(const Tile &tile, const Value &value) {
  typename Tile::PerRow result;
  TE_UNROLL
  for (int row = 0; row < Tile::kRowsPerThread; ++row) {
    float halves[2] = {Op::start(), Op::start()};
    TE_UNROLL
    for (int column = 0; column < Tile::kVectors * kVector; ++column)
      if (tile.has_column(column / kVector, column % kVector))
        halves[column % 2] = Op::combine(halves[column % 2], value.at(row, column));
    result.values[row][0] = Op::combine(halves[0], halves[1]);
  }
  return result;
}

// The same over all chunks of a segment.
template <class Op, class Tile>
struct ChunkReducer : Tile::PerRow {
  TE_DEVICE ChunkReducer() {
    TE_UNROLL
    for (auto &row : this->values)
      row[0] = Op::identity();
  }

  template <class Value>
  TE_DEVICE void add(const Tile &tile, const Value &value) {
    const auto in_chunk = reduce_in_thread<Op>(tile, value);
    TE_UNROLL
    for (int row = 0; row < Tile::kRowsPerThread; ++row)
      this->values[row][0] = Op::combine(this->at(row, 0), in_chunk.at(row, 0));
  }
};

template <class Op, int Lanes>
TE_DEVICE float reduce_lanes(float value) {
  TE_UNROLL
  for (int mask = Lanes / 2; mask > 0; mask /= 2)
    value = Op::combine(value, shuffle_xor(value, mask));
  return value;
}

template <class Op, int Count>
TE_DEVICE float reduce_as_tree(const float *terms) {
  if constexpr (Count == 1)
    return *terms;
  else
    return Op::combine(reduce_as_tree<Op, Count / 2>(terms),
                       reduce_as_tree<Op, Count - Count / 2>(terms + Count / 2));
}

template <class Tile, int Count>
struct PerRowValues {
  typename Tile::PerRow of[Count];

  TE_DEVICE float &operator[](int index) {
    return of[index / Tile::kRowsPerThread].values[index % Tile::kRowsPerThread][0];
  }
};

// Combines what the threads that share a segment have each reduced, and gives all of them the
// result.
template <class Op, class Memory, class Tile, class... Partials>
TE_DEVICE auto reduce_rows(const Tile &tile, int step, const Partials &...partials) {
  constexpr int kValues = sizeof...(Partials) * Tile::kRowsPerThread;
  PerRowValues<Tile, sizeof...(Partials)> values{{partials...}};
  TE_UNROLL
  for (int index = 0; index < kValues; ++index)
    values[index] = reduce_lanes<Op, kLeast<Tile::kThreadsPerRow, kWarp>>(values[index]);
  if constexpr (Tile::kThreadsPerRow > kWarp) {
    constexpr int kWarps = Tile::kThreads / kWarp, kTeam = Tile::kThreadsPerRow / kWarp;
    // Steps use two sets in turn, so that no barrier has to follow the reads.
    float *parts =
        Memory::template array<float, 2 * kValues * kWarps>() + (step & 1) * kValues * kWarps;
    u32 warp = u32(thread_index()) / kWarp;
    if (tile.thread_in_row % kWarp == 0) {
      TE_UNROLL
      for (int index = 0; index < kValues; ++index)
        parts[index * kWarps + warp] = values[index];
    }
    // With barriers of their own, one team works while another waits.
    if constexpr (kTeam == kWarps || kWarps / kTeam > 15)
      sync_cta();
    else
      sync_team(int(warp / kTeam), Tile::kThreadsPerRow);
    TE_UNROLL
    for (int index = 0; index < kValues; ++index)
      values[index] = reduce_as_tree<Op, kTeam>(parts + index * kWarps +
                                                (kTeam == kWarps ? 0 : warp / kTeam * kTeam));
  }
  return values;
}

// Writes one row for each row tile.
template <class Op, class Tile, class Memory, class T>
class ColumnReducer {
public:
  TE_DEVICE ColumnReducer(const Tile &tile, T *buffer) : tile(tile), buffer(buffer) {
    TE_UNROLL
    for (float &partial : partials.values[0])
      partial = Op::identity();
  }

  template <class Value>
  TE_DEVICE void add(int step, const Value &value) {
    TE_UNROLL
    for (int row = 0; row < Tile::kRowsPerThread; ++row) {
      TE_UNROLL
      for (int column = 0; column < Tile::kVectors * kVector; ++column)
        if (tile.has_row(step, row))
          partials.values[0][column] = Op::combine(partials.at(0, column), value.at(row, column));
    }
  }

  TE_DEVICE void finish() {
    T *target = buffer + tile.row_tile * i64(Tile::kColumns) + tile.first_column;
    if constexpr (Tile::kRowTeams == 1)
      write_own(target);
    else
      write_combined(target);
  }

private:
  TE_DEVICE void write_own(T *target) const {
    TE_UNROLL
    for (int column = 0; column < Tile::kVectors * kVector; ++column)
      if (tile.has_column(column / kVector, column % kVector))
        target[tile.column(column / kVector) + column % kVector] =
            narrow<T>(partials.at(0, column));
  }

  TE_DEVICE void write_combined(T *target) const {
    float *parts = Memory::template array<float, Tile::kRowTeams * Tile::kSlots>();
    TE_UNROLL
    for (int vector = 0; vector < Tile::kVectors; ++vector)
      *reinterpret_cast<Vector<float> *>(parts + tile.team * Tile::kSlots + tile.slot(vector)) =
          partials.template narrowed<float>(0, vector);
    sync_cta();
    for (int slot = thread_index(); slot < Tile::kSlots; slot += Tile::kThreads) {
      float combined = Op::identity();
      for (int team = 0; team < Tile::kRowTeams; ++team)
        combined = Op::combine(combined, parts[team * Tile::kSlots + slot]);
      if (tile.has_slot(slot))
        target[Tile::column_of_slot(slot)] = narrow<T>(combined);
    }
  }

  const Tile &tile;
  T *buffer;
  typename Tile::PerColumn partials;
};

// Writes one number for each CTA.
template <class Op, class Tile, class Memory, class T>
class TotalReducer {
public:
  TE_DEVICE TotalReducer(const Tile &tile, T *buffer) : tile(tile), buffer(buffer) {}

  template <class Value>
  TE_DEVICE void add(int step, const Value &value) {
    const auto in_thread = reduce_in_thread<Op>(tile, value);
    TE_UNROLL
    for (int row = 0; row < Tile::kRowsPerThread; ++row)
      if (tile.has_row(step, row))
        total = Op::combine(total, in_thread.at(row, 0));
  }

  TE_DEVICE void finish() {
    constexpr int kWarps = Tile::kThreads / kWarp;
    float *parts = Memory::template array<float, kWarps>();
    const int thread = thread_index();
    total = reduce_lanes<Op, kWarp>(total);
    if (thread % kWarp == 0)
      parts[thread / kWarp] = total;
    sync_cta();
    if (thread == 0)
      buffer[tile.row_tile * i64(Tile::kTilesAcross) + tile.first_column / Tile::kWidth] =
          narrow<T>(reduce_as_tree<Op, kWarps>(parts));
  }

private:
  const Tile &tile;
  T *buffer;
  float total = Op::identity();
};

} // namespace te
