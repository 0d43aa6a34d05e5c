// The warpgroups that multiply in the backward pass of attention, for heads of more than 128.

#pragma once

#include "attention/backward_results.cuh"
#include "attention/backward_scores.cuh"

namespace te::attention {

// Both have the same 64 keys. The first owns the gradient of their values, and does the softmax.
// The second owns that of the keys, and makes that of the queries. In each step it hands the
// gradient of the probabilities to the first, and gets that of the scores back.
template <class Config, class Gradient>
class WideBackwardMath {
  using Layout = BackwardLayout<Config>;
  using Results = BackwardResults<Config>;
  using T = typename Layout::T;
  using Step = typename Gradient::Step;
  using QueryRing = typename Layout::QueryRing;
  using ScoreRing = typename Layout::ScoreRing;

public:
  TE_DEVICE WideBackwardMath(const BlockMask<Config> &block_mask, const Gradient &gradient,
                             int group)
      : block_mask(block_mask), gradient(gradient), group(group) {}

  TE_DEVICE void run(T *key_grad, T *value_grad) {
    if (group == 0)
      own</*OfKeys=*/false>(value_grad);
    else
      own</*OfKeys=*/true>(key_grad);
  }

private:
  // A named barrier.
  static constexpr int kPullsReady = 1;

  template <bool OfKeys>
  TE_DEVICE void own(T *grad) {
    for (;; ++item) {
      Layout::KeyRing::await_full(item);
      const Work<Config> &work = Layout::shared_work(item);
      if (work.tile < 0)
        return;
      float sums[(OfKeys ? Layout::kKeySize : Layout::kValueSize) / 2] = {};
      const typename Layout::Steps steps(work);
      auto seen = Layout::find_seen(block_mask, work, steps);
      const int key = Layout::first_key(work), diagonal = key - work.sequence.shift();
      TE_NO_UNROLL
      for (int step = seen.from(0); step < steps.count; step = seen.from(step + 1), ++use) {
        if constexpr (OfKeys)
          add_to_keys(sums);
        else
          add_to_values(
              sums, {item, key, diagonal, steps.first_query(step), step, seen.is_partial(step)});
      }
      const Span<int> span = work.sequence.keys;
      const int head = work.head, tile = work.tile;
      Layout::KeyRing::release(item);
      Results::template store<kWarpGroup>(grad, span, head, tile, key, sums,
                                          OfKeys ? Config::kScale : 1.0f);
    }
  }

  // A thread's pair of pulls. They pass through the stage that the step's first square will take.
  TE_DEVICE u32 locate_pulls(int index) const {
    return Layout::SquareRing::address(use * Layout::kSquares) +
           (index / 2 * kWarpGroup + u32(thread_index()) % kWarpGroup) * 8;
  }

  TE_DEVICE void add_to_values(float (&sums)[Layout::kValueSize / 2], Step step) const {
    float scores[32], pulls[32];
    gradient.prepare(step);
    QueryRing::await_full(use);
    typename Gradient::Statistics shifts;
    Gradient::load_shifts(shifts, use);
    start_dots(scores, Layout::keys(item), 0, Layout::queries(use));
    gradient.differentiate(
        step, use, shifts, scores, pulls,
        [&] {
          wgmma_wait<0>();
          pin<32>(scores);
        },
        [&] {
          wait_at<2 * kWarpGroup>(kPullsReady);
          TE_UNROLL
          for (int index = 0; index < 32; index += 2) {
            float pair[2];
            load_shared(locate_pulls(index), pair);
            pulls[index] = pair[0];
            pulls[index + 1] = pair[1];
          }
        });
    u32 probabilities[16], score_grads[16];
    pack<T>(scores, probabilities);
    pack<T>(pulls, score_grads);
    Results::share(score_grads, 0, use);
    start_weighted_sums(sums, probabilities, Layout::grads(use));
    wgmma_wait<0>();
    pin<Layout::kValueSize / 2>(sums);
    pin<16>(probabilities);
    QueryRing::release(use);
  }

  TE_DEVICE void add_to_keys(float (&sums)[Layout::kKeySize / 2]) const {
    const u32 turn = use * Layout::kSquares;
    float square[32];
    QueryRing::await_full(use);
    start_dots(square, Layout::values(item), 0, Layout::grads(use));
    Layout::SquareRing::await_empty(turn);
    wgmma_wait<0>();
    pin<32>(square);
    TE_UNROLL
    for (int index = 0; index < 32; index += 2)
      store_shared(locate_pulls(index), square[index], square[index + 1]);
    arrive_at<2 * kWarpGroup>(kPullsReady);

    ScoreRing::await_full(use);
    start_weighted_sums(sums, typename Layout::ScoreGrads{ScoreRing::address(use)},
                        Layout::queries(use));
    wgmma_wait<0>();
    pin<Layout::kKeySize / 2>(sums);
    QueryRing::release(use);
    TE_NO_UNROLL
    for (int index = 0; index < Layout::kSquares; ++index) {
      Results::start_query_grad(square, item, index, use);
      wgmma_wait<0>();
      pin<32>(square);
      Results::hand_over(square, turn + index);
    }
    ScoreRing::release_for_warp(use);
  }

  const BlockMask<Config> &block_mask;
  const Gradient &gradient;
  const int group;
  // The tiles and the steps that this CTA has taken.
  u32 item = 0, use = 0;
};

} // namespace te::attention
