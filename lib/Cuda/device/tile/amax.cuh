// The largest magnitude in a tile, and counts of its elements. Neither depends on an order.

#pragma once

#include "tile/tile.cuh"

namespace te {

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

// Raises `*target` with one atomic operation for each CTA, or for each warp.
template <class Tile, class Memory, bool ByWarps = false>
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
    if constexpr (ByWarps) {
      if (thread % kWarp == 0 && enabled)
        atomic_max_global(reinterpret_cast<u32 *>(target), bits);
      return;
    }
    if (thread % kWarp == 0)
      parts[thread / kWarp] = bits;
    sync_cta();
    if (thread != 0 || !enabled)
      return;
    TE_UNROLL
    for (int warp = 1; warp < kWarps; ++warp)
      bits = parts[warp] > bits ? parts[warp] : bits;
    atomic_max_global(reinterpret_cast<u32 *>(target), bits);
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

} // namespace te
