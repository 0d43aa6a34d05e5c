// Sums along rows and down columns, counts, and the largest magnitude. Every sum has a fixed order.

#pragma once

#include "tile/tile.cuh"

namespace te {

template <class Tile, int Count>
struct RowSums {
  typename Tile::PerRow of[Count];
};

// Sums over this thread's part of each segment, then over the lanes of its warp that share the
// segment.
template <class Tile, class Value>
TE_DEVICE typename Tile::PerRow sum_in_warp(const Tile &tile, const Value &value) {
  typename Tile::PerRow sums;
  TE_UNROLL
  for (int row = 0; row < Tile::kRowsPerThread; ++row) {
    // Adding to -0 changes nothing, so the compiler drops it.
    float halves[2] = {-0.0f, -0.0f};
    TE_UNROLL
    for (int column = 0; column < Tile::kVectors * kVector; ++column)
      if (tile.has_column(column / kVector, column % kVector))
        halves[column % 2] += value.at(row, column);
    float sum = halves[0] + halves[1];
    TE_UNROLL
    for (int mask = (Tile::kThreadsPerRow < kWarp ? Tile::kThreadsPerRow : kWarp) / 2; mask > 0;
         mask /= 2)
      sum += shuffle_xor(sum, mask);
    sums.values[row][0] = sum;
  }
  return sums;
}

template <int Count>
TE_DEVICE float sum_as_tree(const float *terms) {
  if constexpr (Count == 1)
    return *terms;
  else
    return sum_as_tree<Count / 2>(terms) + sum_as_tree<Count - Count / 2>(terms + Count / 2);
}

template <class Memory, class Tile, class... Values>
TE_DEVICE auto row_sums(const Tile &tile, int step, const Values &...values) {
  RowSums<Tile, sizeof...(Values)> sums{{sum_in_warp(tile, values)...}};
  if constexpr (Tile::kThreadsPerRow > kWarp) {
    constexpr int kWarps = Tile::kThreads / kWarp, kTeam = Tile::kThreadsPerRow / kWarp;
    constexpr int kSums = sizeof...(Values) * Tile::kRowsPerThread;
    // Steps use two sets in turn, so that no barrier has to follow the reads.
    float *parts =
        Memory::template array<float, 2 * kSums * kWarps>() + (step & 1) * kSums * kWarps;
    u32 warp = u32(thread_index()) / kWarp;
    if (tile.thread_in_row % kWarp == 0) {
      TE_UNROLL
      for (int index = 0; index < kSums; ++index)
        parts[index * kWarps + warp] =
            sums.of[index / Tile::kRowsPerThread].values[index % Tile::kRowsPerThread][0];
    }
    // With barriers of their own, one team works while another waits.
    if constexpr (kTeam == kWarps || kWarps / kTeam > 15)
      sync_cta();
    else
      sync_team(int(warp / kTeam), Tile::kThreadsPerRow);
    TE_UNROLL
    for (int index = 0; index < kSums; ++index) {
      const float *team = parts + index * kWarps + (kTeam == kWarps ? 0 : warp / kTeam * kTeam);
      sums.of[index / Tile::kRowsPerThread].values[index % Tile::kRowsPerThread][0] =
          sum_as_tree<kTeam>(team);
    }
  }
  return sums;
}

template <bool KeepsNaN>
TE_DEVICE float larger_magnitude(float largest, float value) {
  if constexpr (KeepsNaN) {
    u32 bits = to_bits(value) & 0x7FFFFFFFu;
    return from_bits(bits > to_bits(largest) ? bits : to_bits(largest));
  } else {
    return fmaxf(largest, fabsf(value));
  }
}

// The largest magnitude in some of a thread's vectors. Selecting rather than skipping keeps this
// free of branches.
template <bool KeepsNaN, class Tile, class Value>
class Largest {
public:
  TE_DEVICE void add(const Tile &tile, const Value &value, int row, int vector,
                     bool is_wanted = true) {
    float raised = largest;
    TE_UNROLL
    for (int element = 0; element < kVector; ++element) {
      bool is_inside = Tile::kWholeVectors || tile.has_column(vector, element);
      raised = larger_magnitude<KeepsNaN>(
          raised, is_inside ? value.at(row, vector * kVector + element) : 0.0f);
    }
    largest = is_wanted && tile.has_column(vector, 0) ? raised : largest;
  }

  TE_DEVICE float get() const { return largest; }

private:
  float largest = 0;
};

template <class Tile, int Rows, int Vectors>
  requires(Tile::kWholeVectors)
class Largest<false, Tile, Bf16Fragment<Rows, Vectors>> {
public:
  TE_DEVICE void add(const Tile &tile, const Bf16Fragment<Rows, Vectors> &value, int row,
                     int vector, bool is_wanted = true) {
    u32 raised = pair;
    TE_UNROLL
    for (u32 word : value.vectors[Rows == 1 ? 0 : row][vector].words)
      raised = raise_bf16_pair(raised, word);
    pair = is_wanted && tile.has_column(vector, 0) ? raised : pair;
  }

  TE_DEVICE float get() const {
    return fmaxf(fabsf(widen_bf16_half(pair, 0)), fabsf(widen_bf16_half(pair, 1)));
  }

private:
  u32 pair = 0;
};

// Raises `*target` with one atomic operation for each CTA.
template <class Tile, class Memory>
class AtomicAmax {
public:
  TE_DEVICE AtomicAmax(const Tile &tile, float *target, bool enabled)
      : tile(tile), target(target), enabled(enabled) {}

  template <class Value>
  TE_DEVICE void add(int step, const Value &value) {
    TE_UNROLL
    for (int row = 0; row < Tile::kRowsPerThread; ++row) {
      Largest<false, Tile, Value> in_row;
      TE_UNROLL
      for (int vector = 0; vector < Tile::kVectors; ++vector)
        in_row.add(tile, value, row, vector);
      largest = fmaxf(largest, tile.has_row(step, row) ? in_row.get() : 0.0f);
    }
  }

  // Magnitudes are ordered as their bits are.
  TE_DEVICE void finish() {
    constexpr int kWarps = Tile::kThreads / kWarp;
    u32 *parts = Memory::template array<u32, kWarps>();
    int thread = thread_index();
    u32 bits = warp_max(to_bits(largest));
    if (thread % kWarp == 0)
      parts[thread / kWarp] = bits;
    sync_cta();
    if (thread != 0 || !enabled)
      return;
    TE_UNROLL
    for (int warp = 1; warp < kWarps; ++warp)
      bits = parts[warp] > bits ? parts[warp] : bits;
    atomic_max(reinterpret_cast<u32 *>(target), bits);
  }

private:
  const Tile &tile;
  float *target;
  bool enabled;
  float largest = 0;
};

// Adds the number of elements that are not zero to `*target`. Integer sums have no order.
template <class Tile>
class Counter {
public:
  TE_DEVICE Counter(const Tile &tile, i64 *target) : tile(tile), target(target) {}

  template <class Value>
  TE_DEVICE void add(int step, const Value &value) {
    TE_UNROLL
    for (int row = 0; row < Tile::kRowsPerThread; ++row) {
      TE_UNROLL
      for (int column = 0; column < Tile::kVectors * kVector; ++column)
        count += tile.has_row(step, row) && tile.has_column(column / kVector, column % kVector) &&
                 value.at(row, column) != 0;
    }
  }

  TE_DEVICE void finish() {
    TE_UNROLL
    for (int mask = kWarp / 2; mask > 0; mask /= 2)
      count += to_bits(shuffle_xor(from_bits(count), mask));
    if (thread_index() % kWarp == 0 && count != 0)
      atomic_add(reinterpret_cast<u64 *>(target), count);
  }

private:
  const Tile &tile;
  i64 *target;
  u32 count = 0;
};

// Writes one row of sums for each row tile.
template <class Tile, class Memory, class T>
class ColumnSummer {
public:
  TE_DEVICE ColumnSummer(const Tile &tile, T *buffer) : tile(tile), buffer(buffer) {}

  template <class Value>
  TE_DEVICE void add(int step, const Value &value) {
    TE_UNROLL
    for (int row = 0; row < Tile::kRowsPerThread; ++row) {
      TE_UNROLL
      for (int column = 0; column < Tile::kVectors * kVector; ++column)
        if (tile.has_row(step, row))
          sums.values[0][column] += value.at(row, column);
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
        target[tile.column(column / kVector) + column % kVector] = narrow<T>(sums.at(0, column));
  }

  TE_DEVICE void write_combined(T *target) const {
    float *parts = Memory::template array<float, Tile::kRowTeams * Tile::kSlots>();
    TE_UNROLL
    for (int vector = 0; vector < Tile::kVectors; ++vector)
      *reinterpret_cast<Vector<float> *>(parts + tile.team * Tile::kSlots + tile.slot(vector)) =
          sums.template narrowed<float>(0, vector);
    sync_cta();
    for (int slot = thread_index(); slot < Tile::kSlots; slot += Tile::kThreads) {
      float sum = 0;
      for (int team = 0; team < Tile::kRowTeams; ++team)
        sum += parts[team * Tile::kSlots + slot];
      if (tile.has_slot(slot))
        target[Tile::column_of_slot(slot)] = narrow<T>(sum);
    }
  }

  const Tile &tile;
  T *buffer;
  typename Tile::PerColumn sums = {};
};

} // namespace te
