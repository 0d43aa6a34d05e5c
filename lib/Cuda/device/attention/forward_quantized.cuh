// The products of a math warpgroup in 8 bits: queries by keys in INT8, and weights by values in
// E4M3. The tensor cores sum FP8 in few bits, so each step's sum is added to the total in FP32.

#pragma once

#include "attention/forward_math.cuh"

namespace te::attention {

// As `attend`, but the scores and the step's sum take the same registers, one after the other. The
// warpgroups hide each other's waits.
template <class Config, class Regions>
TE_DEVICE void attend_in_8_bits(QueryGroup<Config, Regions> &own, u32 &use) {
  using Layout = ForwardLayout<Config>;
  using KeyRing = typename Layout::KeyRing;
  using ValueRing = typename Layout::ValueRing;
  constexpr int kKeys = Layout::kKeys, kSize = Config::kValueSize;
  const typename Layout::Steps steps(own.work);
  auto seen = Layout::find_seen(own.block_mask, own.work, steps);

  auto find_scores = [&](float (&scores)[kKeys / 2], float (&to_log2)[2]) {
    typename Layout::QueryCodes queries{Layout::QueryRing::address(own.item)};
    const typename Layout::KeyCodes keys{KeyRing::address(use)};
    u32 products[kKeys / 2];
    pin<1>(&queries.address);
    KeyRing::await_full(use);
    wgmma_fence();
    TE_UNROLL
    for (int index = 0; index < Config::kKeySize / 32; ++index)
      wgmma_int8(products, queries.along(index, 64 * own.group), keys.along(index), index > 0);
    wgmma_commit();
    TE_UNROLL
    for (int row = 0; row < 2; ++row)
      to_log2[row] = load_shared(queries.scale(64 * own.group + own_row() + 8 * row)) *
                     (Config::kScale * kLog2E);
    wgmma_wait<0>();
    pin<kKeys / 2>(products);
    TE_UNROLL
    for (int first = 0; first < kKeys / 2; first += 4) {
      float scales[2];
      load_shared(keys.scale(column_of(first)), scales);
      TE_UNROLL
      for (int index = first; index < first + 4; ++index)
        scores[index] = float(i32(products[index])) * scales[index % 2];
    }
    KeyRing::release(use);
  };
  auto add_values = [&](u32(&weights)[kKeys / 8], const float (&factors)[2]) {
    const typename Layout::ValueCodes values{ValueRing::address(use)};
    float part[kSize / 2];
    pin<kKeys / 8>(weights);
    ValueRing::await_full(use);
    wgmma_fence();
    TE_UNROLL
    for (int index = 0; index < kKeys / 32; ++index)
      wgmma<e4m3, kSize, false>(part, weights + 4 * index, values.along(index), index > 0);
    wgmma_commit();
    const float scale = load_shared(values.scale(0));
    wgmma_wait<0>();
    pin<kSize / 2>(part);
    pin<kKeys / 8>(weights);
    ValueRing::release(use);
    TE_UNROLL
    for (int index = 0; index < kSize / 2; ++index)
      own.sums[index] = fmaf(part[index], factors[index / 2 % 2] * scale, own.sums[index]);
    pin<kSize / 2>(own.sums);
  };

  TE_NO_UNROLL
  for (int step = seen.from(0); step < steps.count; step = seen.from(step + 1), ++use) {
    const int key = steps.first_key(step);
    float scores[kKeys / 2], to_log2[2], factors[2];
    const u64 kept = own.draw(key);
    find_scores(scores, to_log2);
    own.mask(scores, key, seen.is_partial(step));
    if (own.softmax.weigh_apart(scores, to_log2, factors))
      own.softmax.rescale(own.sums);
    if constexpr (Config::kThreshold > 0)
      keep_only(scores, kept, 0);
    u32 weights[kKeys / 8];
    TE_UNROLL
    for (int word = 0; word < kKeys / 8; ++word) {
      const float *pair = scores + word / 2 * 8 + word % 2 * 2;
      weights[word] =
          join_halves(pack_pair<e4m3>(pair[0], pair[1]), pack_pair<e4m3>(pair[4], pair[5]));
    }
    add_values(weights, factors);
  }
  Layout::QueryRing::release(own.item);
}

} // namespace te::attention
