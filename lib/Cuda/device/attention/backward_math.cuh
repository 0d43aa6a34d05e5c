// The warpgroups that multiply in the backward pass of attention, for heads of up to 128.

#pragma once

#include "attention/backward_results.cuh"
#include "attention/backward_scores.cuh"

namespace te::attention {

// Owns 64 keys of each tile. Scores are computed transposed, so that the probabilities and the
// scores' gradient go from registers into the gradients of the values and the keys. Those stay in
// registers over all heads of the group.
template <class Config, class Gradient>
class BackwardMath {
  using Layout = BackwardLayout<Config>;
  using Results = BackwardResults<Config>;
  using T = typename Layout::T;
  using Step = typename Gradient::Step;
  static constexpr int kQueries = Layout::kQueries, kSize = Layout::kKeySize;

public:
  TE_DEVICE BackwardMath(const BlockMask<Config> &block_mask, const Gradient &gradient, int group)
      : block_mask(block_mask), gradient(gradient), group(group) {}

  TE_DEVICE void run(T *key_grad, T *value_grad) {
    if (group == 1)
      pass_turn();
    for (;; ++item) {
      Layout::KeyRing::await_full(item);
      const Work<Config> &work = Layout::shared_work(item);
      if (work.tile < 0)
        break;
      Sums sums = {};
      const typename Layout::Steps steps(work);
      auto seen = Layout::find_seen(block_mask, work, steps);
      const int key = first_key(work), diagonal = key - work.sequence.shift();
      auto describe = [&](int step) {
        const bool is_partial = seen.is_partial(step);
        if constexpr (kIsShortOfRegisters)
          return Step{item,
                      first_key(work),
                      first_key(work) - work.sequence.shift(),
                      typename Layout::Steps(work).first_query(step),
                      step,
                      is_partial};
        return Step{item, key, diagonal, steps.first_query(step), step, is_partial};
      };
      if (int step = seen.from(0); step < steps.count) {
        take_step<false>(sums, describe(step));
        TE_NO_UNROLL
        while ((step = seen.from(step + 1)) < steps.count)
          take_step<kLag>(sums, describe(step));
        pass_turn();
        if constexpr (kLag) {
          float square[32];
          Results::start_query_grad(square, item, group, use - 1);
          wgmma_wait<0>();
          hand_over(square, use - 1);
        }
      }
      const Span<int> span = work.sequence.keys;
      const int head = work.head, tile = work.tile;
      const int first = kIsShortOfRegisters ? first_key(work) : key;
      Layout::KeyRing::release(item);
      constexpr int kThreads = 2 * kWarpGroup;
      Results::template store<kThreads>(key_grad, span, head, tile, first, sums.keys,
                                        Config::kScale);
      Results::template store<kThreads>(value_grad, span, head, tile, first, sums.values, 1.0f);
    }
    if (group == 0)
      await_turn();
  }

private:
  struct Sums {
    float keys[kSize / 2], values[kSize / 2];
  };

  // The gradient of the queries needs that of the scores from both warpgroups. If it is taken one
  // step late, they need not meet, and the exponentials of one run beside the products of the
  // other.
  static constexpr bool kLag = Config::kLag;

  // Each step then reads its place from shared memory again.
  static constexpr bool kIsShortOfRegisters =
      kQueries > 64 && (Config::kThreshold > 0 || Config::kModifiesScores);

  // Left alone, the warpgroups fall into step and leave the tensor cores idle together. A turn has
  // the last three products of a step and the first two of the next. Dropout and regions would add
  // their own work to it.
  static constexpr bool kTakesTurns = kLag && kQueries == 64 && Config::kThreshold == 0 &&
                                      !Config::kMasks && !Config::kModifiesScores;

  TE_DEVICE void await_turn() const {
    if constexpr (kTakesTurns)
      wait_at<2 * kWarpGroup>(1 + group);
  }
  TE_DEVICE void pass_turn() const {
    if constexpr (kTakesTurns)
      arrive_at<2 * kWarpGroup>(2 - group);
  }

  TE_DEVICE int first_key(const Work<Config> &work) const {
    return Layout::first_key(work) + 64 * group;
  }

  template <bool HasEarlier>
  TE_DEVICE void take_step(Sums &sums, Step step) {
    const auto queries = Layout::queries(use), grads = Layout::grads(use);
    typename Gradient::Product scores, pulls;
    gradient.prepare(step);
    Layout::QueryRing::await_full(use);
    if constexpr (!HasEarlier)
      await_turn();
    typename Gradient::Statistics shifts;
    Gradient::load_shifts(shifts, use);
    start_dots(scores, Layout::keys(item), 64 * group, queries);
    start_dots(pulls, Layout::values(item), 64 * group, grads);
    pass_turn();
    gradient.differentiate(
        step, use, shifts, scores, pulls,
        [&] {
          wgmma_wait<1>();
          pin<kQueries / 2>(scores);
        },
        [&] {
          wgmma_wait<0>();
          pin<kQueries / 2>(pulls);
        });
    u32 probabilities[kQueries / 4], score_grads[kQueries / 4];
    pack<T>(scores, probabilities);
    pack<T>(pulls, score_grads);
    Results::share(score_grads, 64 * group, use);

    float square[32];
    await_turn();
    if constexpr (HasEarlier)
      Results::start_query_grad(square, item, group, use - 1);
    start_weighted_sums(sums.values, probabilities, grads);
    if constexpr (!kLag)
      Results::start_query_grad(square, item, group, use);
    start_weighted_sums(sums.keys, score_grads, queries);
    if constexpr (HasEarlier || !kLag) {
      wgmma_wait<kLag ? 2 : 1>();
      hand_over(square, use - kLag);
    }
    wgmma_wait<0>();
    pin<kSize / 2>(sums.values);
    pin<kSize / 2>(sums.keys);
    pin<kQueries / 4>(probabilities);
    pin<kQueries / 4>(score_grads);
    Layout::QueryRing::release(use++);
  }

  TE_DEVICE void hand_over(float (&square)[32], u32 of) const {
    pin<32>(square);
    Layout::ScoreRing::release_for_warp(of);
    Results::hand_over(square, 2 * of + group);
  }

  const BlockMask<Config> &block_mask;
  const Gradient &gradient;
  const int group;
  // The tiles and the steps that this CTA has taken.
  u32 item = 0, use = 0;
};

} // namespace te::attention
