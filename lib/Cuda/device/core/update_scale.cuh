// te.update_scale: one warp for each slot.

#pragma once

#include "core/math.cuh"

namespace te {

// `Limits` lists the bits of each slot's FP32 limit.
template <bool MostRecent, bool FiniteOnly, i64 Length, class Limits>
TE_DEVICE void update_scale(u32 slot, float *scales, float *histories) {
  constexpr int kLanes = 32, kBatch = 32;
  float *history = histories + slot * Length;
  const int lane = thread_index();
  const float latest = history[0];
  if (latest == 0)
    return;
  auto is_skipped = [](float amax) { return FiniteOnly && !(fabsf(amax) <= math::kLargestFloat); };
  if (is_skipped(latest)) {
    sync_cta();
    if (lane == 0)
      history[0] = 0;
    return;
  }

  float largest = fmaxf(fabsf(latest), 0.0f);
  for (i64 first = 0; first < Length; first += kLanes * kBatch) {
    float next[kBatch];
    TE_UNROLL
    for (int index = 0; index < kBatch; ++index) {
      i64 source = first + index * kLanes + lane + 1;
      next[index] = source < Length ? history[source] : latest;
    }
    sync_cta();
    TE_UNROLL
    for (int index = 0; index < kBatch; ++index) {
      i64 target = first + index * kLanes + lane;
      largest = is_skipped(next[index]) ? largest : fmaxf(largest, fabsf(next[index]));
      if (target < Length)
        history[target] = target == 0 ? 0.0f : next[index];
    }
  }

  float amax = MostRecent ? latest : from_bits(warp_max(to_bits(largest)));
  if (lane == 0 && math::is_positive_finite(amax))
    scales[slot] = fminf(from_bits(Limits::at(int(slot))) / amax, math::kLargestFloat);
}

} // namespace te
