// A math warpgroup's 64 queries of a tile, in the forward pass of attention.

#pragma once

#include "attention/dropout.cuh"
#include "attention/forward_layout.cuh"
#include "attention/softmax.cuh"

namespace te::attention {

template <class Config, class Regions>
struct QueryGroup {
  using Layout = ForwardLayout<Config>;
  static constexpr int kKeys = Layout::kKeys;

  const Sequences<Config> &sequences;
  const Regions &regions;
  const BlockMask<Config> &block_mask;
  const i64 *seed;
  const Work<Config> &work;
  int group;
  // The tile's number in this CTA.
  u32 item;
  OnlineSoftmax<Config> softmax = {};
  float sums[Config::kValueSize / 2] = {};

  TE_DEVICE int first_query() const { return Layout::first_query(work) + 64 * group; }

  // Of the step whose first key is `key`.
  TE_DEVICE Pair<int> pair(int key, int row, int column) const {
    return work.sequence.pair(Layout::head_of(work), first_query() + row, key + column);
  }

  template <class Score>
  TE_DEVICE void mask(Score (&scores)[kKeys / 2], int key, bool is_partial, Score hidden) const {
    if (is_partial) {
      const u64 seen = find_elements<kKeys / 2>(
          [&](int row, int column) { return regions.sees(pair(key, row, column)); });
      keep_only(scores, seen, hidden);
    }
    const int diagonal = first_query() + work.sequence.shift();
    mask_band<Config::kLeft, Config::kRight>(scores, diagonal - key, -key, hidden);
  }

  // The elements that dropout keeps.
  TE_DEVICE u64 draw(int key) const {
    if constexpr (Config::kThreshold == 0)
      return 0;
    else
      return draw_for_queries<Config::kThreshold, kKeys>(RandomBits(seed, 0), key, [&](int row) {
        return u32(sequences.statistic(work.sequence, Layout::head_of(work),
                                       most(first_query() + row, 0)));
      });
  }
};

// The scores of a step are started before the values of the one before are added, so that its
// softmax also runs beside the warpgroup's own product. `use` counts the CTA's steps.
template <class Config, class Regions>
TE_DEVICE void attend(QueryGroup<Config, Regions> &own, u32 &use) {
  using Layout = ForwardLayout<Config>;
  using KeyRing = typename Layout::KeyRing;
  using ValueRing = typename Layout::ValueRing;
  using T = typename Layout::T;
  constexpr int kKeys = Layout::kKeys;
  const typename Layout::Steps steps(own.work);
  auto seen = Layout::find_seen(own.block_mask, own.work, steps);
  int step = seen.from(0), key = steps.first_key(step);
  if (step >= steps.count)
    return Layout::QueryRing::release(own.item);
  float scores[kKeys / 2];
  u32 weights[kKeys / 4];
  auto start_scores = [&] {
    start_dots(scores, typename Layout::Queries{Layout::QueryRing::address(own.item)},
               64 * own.group, typename Layout::Keys{KeyRing::address(use)});
  };
  auto start_values = [&](u32 of) {
    start_weighted_sums(own.sums, weights, typename Layout::Values{ValueRing::address(of)});
  };
  auto weigh = [&](u64 kept) {
    pin<kKeys / 2>(scores);
    KeyRing::release_for_warp(use);
    if constexpr (Config::kModifiesScores) {
      TE_UNROLL
      for (int index = 0; index < kKeys / 2; ++index)
        scores[index] =
            kLog2E *
            own.regions.modify(scores[index], own.pair(key, row_of(index), column_of(index))).score;
    }
    own.mask(scores, key, seen.is_partial(step), minus_infinity());
    const bool moves = own.softmax.weigh(scores);
    if constexpr (Config::kThreshold > 0)
      keep_only(scores, kept, 0.0f);
    pin<kKeys / 2>(scores);
    return moves;
  };

  KeyRing::await_full(use);
  start_scores();
  u64 kept = own.draw(key);
  wgmma_wait<0>();
  weigh(kept);
  pack<T>(scores, weights);
  ValueRing::await_full(use);
  TE_NO_UNROLL
  while ((step = seen.from(step + 1)) < steps.count) {
    ++use;
    key = steps.first_key(step);
    KeyRing::await_full(use);
    Layout::await_turn(own.group);
    start_scores();
    start_values(use - 1);
    Layout::pass_turn(own.group);
    kept = own.draw(key);
    wgmma_wait<1>();
    const bool moves = weigh(kept);
    // This branch also keeps ptxas from moving the next wait in front of the exponentials.
    ValueRing::await_full(use);
    wgmma_wait<0>();
    pin<Config::kValueSize / 2>(own.sums);
    pin<kKeys / 4>(weights);
    ValueRing::release_for_warp(use - 1);
    if (moves)
      own.softmax.rescale(own.sums);
    pack<T>(scores, weights);
  }
  Layout::QueryRing::release(own.item);
  start_values(use);
  wgmma_wait<0>();
  pin<Config::kValueSize / 2>(own.sums);
  ValueRing::release_for_warp(use++);
}

} // namespace te::attention
