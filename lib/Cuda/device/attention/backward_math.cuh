// The warpgroups that multiply in the backward pass of attention.

#pragma once

#include "attention/backward_layout.cuh"
#include "attention/dropout.cuh"
#include "attention/scores.cuh"

namespace te::attention {

// Owns 64 keys of each tile. Scores are computed transposed, so that the probabilities and the
// scores' gradient go from registers into the gradients of the values and the keys. Those stay in
// registers over all heads of the group.
template <class Config, class Modify>
class BackwardMath : BackwardLayout<Config> {
  using Layout = BackwardLayout<Config>;
  using Layout::kKeys, Layout::kQueries, Layout::kSize;
  using typename Layout::KeyRing, typename Layout::QueryRing, typename Layout::ScoreRing,
      typename Layout::SquareRing;
  using typename Layout::Keys, typename Layout::Queries, typename Layout::ScoreGrads,
      typename Layout::Steps, typename Layout::T;

public:
  TE_DEVICE BackwardMath(const Sequences<Config> &sequences, const Modify &modify, const i64 *seed,
                         int group)
      : sequences(sequences), modify(modify), seed(seed), group(group) {}

  TE_DEVICE void run(T *key_grad, T *value_grad) {
    for (u32 item = 0;; ++item) {
      KeyRing::await_full(item);
      const Work<Config> &work = Layout::shared_work();
      if (work.tile < 0)
        return;
      Sums sums = {};
      const Steps steps(work);
      const int key = Layout::first_key(work) + 64 * group;
      const int diagonal = key - work.sequence.shift();
      if (steps.count > 0) {
        take_step<false>(sums, key, diagonal, steps.first_query(0), 0);
        TE_NO_UNROLL
        for (int step = 1; step < steps.count; ++step)
          take_step<kLag>(sums, key, diagonal, steps.first_query(step), step);
        if constexpr (kLag) {
          float square[32];
          start_query_grad(square, use - 1);
          wgmma_wait<0>();
          hand_over(square, use - 1);
        }
      }
      const Span<int> span = work.sequence.keys;
      const int head = work.head, tile = work.tile;
      KeyRing::release(item);
      store(key_grad, span, head, tile, key, sums.keys, Config::kScale);
      store(value_grad, span, head, tile, key, sums.values, 1.0f);
    }
  }

private:
  using Product = float[kQueries / 2];

  struct Sums {
    float keys[kSize / 2], values[kSize / 2];
  };

  // The gradient of the queries needs that of the scores from both warpgroups. If it is taken one
  // step late, they need not meet, and the exponentials of one run beside the products of the
  // other.
  static constexpr bool kLag = Config::kLag;

  // `key` is the warpgroup's first, and `diagonal` the query that lies on its diagonal.
  template <bool HasEarlier>
  TE_DEVICE void take_step(Sums &sums, int key, int diagonal, int query, int step) {
    const Queries queries{QueryRing::address(use)}, grads{queries.address + Queries::kBytes};
    const Keys keys{KeyRing::address(0)}, values{keys.address + Keys::kBytes};
    const u32 statistics = Layout::statistics(use) + 4 * own_column();
    Product scores, pulls;
    // Beside the products it would be short of registers.
    const u64 kept = draw(key, query, step);
    QueryRing::await_full(use);
    start_dots(scores, keys, 64 * group, queries);
    start_dots(pulls, values, 64 * group, grads);

    if constexpr (Config::kModifiesScores)
      differentiate_modified(scores, pulls, statistics, kept, key, query, diagonal, step);
    else
      differentiate(scores, pulls, statistics, kept, key, diagonal - query);
    u32 probabilities[kQueries / 4], score_grads[kQueries / 4];
    pack<T>(scores, probabilities);
    pack<T>(pulls, score_grads);
    share(score_grads);

    float square[32];
    if constexpr (HasEarlier)
      start_query_grad(square, use - 1);
    start_weighted_sums(sums.values, probabilities, grads);
    if constexpr (!kLag)
      start_query_grad(square, use);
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
    QueryRing::release(use++);
  }

  // Queries before the first need no mask, since their shift is minus infinity.
  static TE_DEVICE void mask(Product &product, int key, int diagonal) {
    mask_band<Config::kRight, Config::kLeft>(product, diagonal, 0, 0.0f);
    if (key < 0) {
      TE_UNROLL
      for (int index = 0; index < kQueries / 2; ++index)
        product[index] = key + row_of(index) < 0 ? 0.0f : product[index];
    }
  }

  // Awaits the two products. `scores` become the probabilities after dropout, and `pulls`, which
  // are their gradients, become those of the scores.
  static TE_DEVICE void differentiate(Product &scores, Product &pulls, u32 statistics, u64 kept,
                                      int key, int diagonal) {
    wgmma_wait<1>();
    pin<kQueries / 2>(scores);
    for_each_statistic(statistics, [&](int index, float shift) {
      scores[index] = fast_exp2(fmaf(scores[index], Config::kScale * kLog2E, shift));
    });
    mask(scores, key, diagonal);
    // What is dropped is marked by its sign, which frees the registers of the bits.
    if constexpr (Config::kThreshold > 0) {
      TE_UNROLL
      for (int index = 0; index < kQueries / 2; ++index)
        scores[index] = kept >> index & 1 ? scores[index] : -scores[index];
    }
    pin<kQueries / 2>(scores);

    wgmma_wait<0>();
    pin<kQueries / 2>(pulls);
    for_each_statistic(statistics + 4 * kQueries, [&](int index, float delta) {
      const float probability = scores[index];
      if constexpr (Config::kThreshold > 0) {
        scores[index] = max_or_nan(probability, 0) * Config::kKeptFactor;
        pulls[index] = fmaf(scores[index], pulls[index], -fabsf(probability) * delta);
      } else {
        pulls[index] = probability * (pulls[index] - delta);
      }
    });
  }

  // The same in one sweep, since the registers cannot hold the derivatives too.
  TE_DEVICE void differentiate_modified(Product &scores, Product &pulls, u32 statistics, u64 kept,
                                        int key, int query, int diagonal, int step) const {
    const Work<Config> &work = Layout::shared_work();
    const int sequence = work.sequence.index, head = Steps::head(work.head, step);
    wgmma_wait<0>();
    pin<kQueries / 2>(scores);
    pin<kQueries / 2>(pulls);
    TE_UNROLL
    for (int first = 0; first < kQueries / 2; first += 4) {
      float shifts[2], deltas[2];
      load_shared(statistics + 8 * first, shifts);
      load_shared(statistics + 8 * first + 4 * kQueries, deltas);
      TE_UNROLL
      for (int index = first; index < first + 4; ++index) {
        const auto [score, derivative] = modify(scores[index], sequence, key - diagonal, head,
                                                query + column_of(index), key + row_of(index));
        const float probability = fast_exp2(to_log2(score) + shifts[index % 2]);
        const float factor = Config::kThreshold == 0 || kept >> index & 1 ? Config::kKeptFactor : 0;
        scores[index] = probability * factor;
        pulls[index] = probability * derivative * fmaf(pulls[index], factor, -deltas[index % 2]);
      }
    }
    mask(scores, key, diagonal - query);
    mask(pulls, key, diagonal - query);
  }

  // Calls `visit` with the index of each element of a thread's scores, and its query's number.
  template <class Visit>
  static TE_DEVICE void for_each_statistic(u32 address, Visit visit) {
    TE_UNROLL
    for (int query = 0; query < kQueries; query += 8) {
      float pair[2];
      load_shared(address + 4 * query, pair);
      TE_UNROLL
      for (int index = 0; index < 4; ++index)
        visit(query / 2 + index, pair[index % 2]);
    }
  }

  TE_DEVICE u64 draw(int key, int query, int step) const {
    if constexpr (Config::kThreshold == 0) {
      return 0;
    } else {
      const Work<Config> &work = Layout::shared_work();
      return draw_for_keys<Config::kThreshold, kQueries>(RandomBits(seed, 0), key, [&](int column) {
        return u32(sequences.statistic(work.sequence, Steps::head(work.head, step),
                                       most(query + column, 0)));
      });
    }
  }

  TE_DEVICE void share(const u32 (&score_grads)[kQueries / 4]) const {
    const int lane = lane_index(), row = 64 * group + own_row() - lane / 4 + lane % 16;
    const u32 first = ScoreRing::address(use) + swizzle(row, lane / 16 * 16);
    ScoreRing::await_empty(use);
    TE_UNROLL
    for (int query = 0; query < kQueries; query += 16) {
      const u32 *pairs = score_grads + query / 4;
      store_matrices((first ^ query % 64 * 2) + query / 64 * ScoreGrads::kBoxBytes,
                     {pairs[0], pairs[1], pairs[2], pairs[3]});
    }
    ScoreRing::publish(use);
  }

  TE_DEVICE void start_query_grad(float (&square)[32], u32 of) const {
    const ScoreGrads score_grads{ScoreRing::address(of)};
    Keys keys{KeyRing::address(0) + Layout::square_column(group) / 64 * Keys::kBoxBytes};
    pin<1>(&keys.address);
    ScoreRing::await_full(of);
    wgmma_fence();
    TE_UNROLL
    for (int step = 0; step < kKeys / 16; ++step)
      wgmma<T, T, 64, true, true>(square, score_grads.down(step, Layout::square_row(group)),
                                  keys.down(step), step > 0);
    wgmma_commit();
  }

  // Leaves the square in two boxes of 32 columns. Odd rows go through each box in another order,
  // since they would meet their neighbours in the same banks.
  TE_DEVICE void hand_over(float (&square)[32], u32 of) const {
    pin<32>(square);
    ScoreRing::release(of);
    const u32 turn = 2 * of + group;
    const bool is_odd = lane_index() / 4 % 2;
    const u32 first =
        SquareRing::address(turn) + swizzle(own_row(), 4 * own_column() + 64 * is_odd);
    SquareRing::await_empty(turn);
    TE_UNROLL
    for (int index = 0; index < 32; index += 2) {
      const int column = index / 4 * 8, row = index / 2 % 2 * 8;
      store_shared((first ^ column % 32 * 4) + (column / 32 * 64 + row) * kRowBytes,
                   is_odd ? square[index ^ 8] : square[index],
                   is_odd ? square[(index ^ 8) + 1] : square[index + 1]);
    }
    SquareRing::publish(turn);
  }

  TE_DEVICE void store(T *grad, const Span<int> &span, int kv_head, int tile, int key,
                       const float (&sums)[kSize / 2], float factor) const {
    constexpr int kHeads = Config::kKvHeads;
    T *head = grad + (i64(span.first) * kHeads + kv_head) * kSize;
    TE_UNROLL
    for (int row = 0; row < 2; ++row) {
      const int own = key + own_row() + 8 * row;
      store_row(head + i64(own) * kHeads * kSize, own >= 0 && own < span.length, sums, row, factor);
    }
    if constexpr (Config::kPacked || Config::kHasLengths)
      clear_rows<2 * kWarpGroup, kSize, kHeads>(head, padding_of<kKeys>(span, tile),
                                                thread_index() - kWarpGroup);
  }

  const Sequences<Config> &sequences;
  const Modify &modify;
  const i64 *seed;
  const int group;
  // The steps that this CTA has taken.
  u32 use = 0;
};

} // namespace te::attention
