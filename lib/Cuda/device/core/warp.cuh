// Reductions over the lanes of a warp, whose result every lane gets.

#pragma once

#include "core/platform.cuh"

namespace te {

constexpr int kWarp = 32;

TE_DEVICE int lane_index() { return int(u32(thread_index()) % kWarp); }

TE_DEVICE u32 shuffle_bits(u32 bits, int lane) { return to_bits(shuffle(from_bits(bits), lane)); }

// Over each team of `Lanes` neighbours.
template <int Lanes = kWarp>
TE_DEVICE float sum_lanes(float value) {
  TE_UNROLL
  for (int mask = 1; mask < Lanes; mask *= 2)
    value += shuffle_xor(value, mask);
  return value;
}

template <int Lanes = kWarp>
TE_DEVICE float max_lanes(float value) {
  TE_UNROLL
  for (int mask = 1; mask < Lanes; mask *= 2)
    value = fmaxf(value, shuffle_xor(value, mask));
  return value;
}

} // namespace te
