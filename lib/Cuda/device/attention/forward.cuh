// The forward pass of attention on sm_90a. A CTA stays on its multiprocessor, and takes one tile of
// queries after another:
//
//   producer  one warp draws the tiles, and keeps rings of queries, keys and values filled;
//   math      two or three warpgroups have 64 queries each, and go back from the last key that the
//             tile sees. They take turns at the tensor cores, so the softmax of one runs beside the
//             products of another.
//
// Where there are too few tiles to fill the card, each is split `Config::kSplits` ways along its
// keys, and split_keys.cuh merges the parts.

#pragma once

#include "attention/block_mask.cuh"
#include "attention/dropout.cuh"
#include "attention/softmax.cuh"
#include "attention/split_keys.cuh"
#include "attention/work.cuh"

namespace te::attention {

template <class Config, class Regions>
class Forward {
public:
  using T = typename Config::Element;

  TE_DEVICE Forward(const Sequences<Config> &sequences, const Regions &regions,
                    BlockMask<Config> block_mask, const i64 *seed, void *output, float *log_sum_exp)
      : sequences(sequences), regions(regions), block_mask(block_mask), seed(seed), output(output),
        log_sum_exp(log_sum_exp) {}

  TE_DEVICE void run(TensorMapRef query, TensorMapRef key, TensorMapRef value, u32 *counter) const {
    if (thread_index() == 0) {
      prefetch(query);
      prefetch(key);
      prefetch(value);
      QueryRing::initialize(1, kMathWarps);
      KeyRing::initialize(1, kMathWarps);
      ValueRing::initialize(1, kMathWarps);
      publish_to_copies();
    }
    sync_cta();
    const int warp = warp_index();
    if (warp < 4) {
      set_registers<kRegistersAtLaunch, kProducerRegisters>();
      if (warp == 0)
        produce(query, key, value, counter);
    } else {
      set_registers<kRegistersAtLaunch, kMathRegisters>();
      consume(warp / 4 - 1);
    }
  }

private:
  static constexpr int kQueries = Config::kTileQueries, kKeys = Config::kTileKeys;
  static constexpr int kGroups = kQueries / 64, kMathWarps = 4 * kGroups, kSplits = Config::kSplits;
  static constexpr int kRegistersAtLaunch = 512 / (kGroups + 1) / 8 * 8;
  static constexpr int kMathRegisters = kGroups == 2 ? 232 : 160;
  static constexpr int kProducerRegisters = kGroups == 2 ? 40 : 32;
  // Named barriers, one for each math warpgroup.
  static constexpr int kFirstTurn = 1;

  using Queries = Operand<T, kQueries, Config::kKeySize>;
  using Keys = Operand<T, kKeys, Config::kKeySize>;
  using Values = Operand<T, kKeys, Config::kValueSize>;
  // The barriers and the tiles' descriptions come first. The swizzle repeats every 1024 bytes.
  using QueryRing = Ring<Config::kQueryStages, 1024, Queries::kBytes, 0>;
  using KeyRing = Ring<Config::kStages, QueryRing::kEnd, Keys::kBytes, QueryRing::kBarriersEnd>;
  using ValueRing = Ring<Config::kStages, KeyRing::kEnd, Values::kBytes, KeyRing::kBarriersEnd>;
  static_assert(ValueRing::kEnd <= Config::kSharedBytes,
                "the compiler granted too little shared memory");

  // It travels with the queries.
  static TE_DEVICE Work<Config> &shared_work(u32 item) {
    return *reinterpret_cast<Work<Config> *>(shared_memory() + ValueRing::kBarriersEnd +
                                             QueryRing::stage(item) * kWorkBytes);
  }

  static TE_DEVICE int first_query(const Work<Config> &work) {
    return work.sequence.queries.length - (work.tile + 1) * kQueries;
  }

  // A tile's head also counts its split.
  static TE_DEVICE int head_of(const Work<Config> &work) {
    return kSplits > 1 ? work.head % Config::kHeads : work.head;
  }

  // They go back from the key before `end`.
  struct Steps {
    int count, end;

    TE_DEVICE explicit Steps(const Work<Config> &work) {
      const Range<int> seen = work.sequence.keys_of(first_query(work), kQueries);
      end = seen.end;
      if constexpr (Config::kMasks)
        end += (work.sequence.keys.length - end) % BlockMask<Config>::kRows;
      count = seen.size() > 0 ? (end - seen.begin + kKeys - 1) / kKeys : 0;
      if constexpr (kSplits > 1) {
        const int share = (count + kSplits - 1) / kSplits;
        const int before = least(work.head / Config::kHeads * share, count);
        end -= before * kKeys;
        count = least(share, count - before);
      }
    }

    TE_DEVICE int first_key(int step) const { return end - (step + 1) * kKeys; }
  };

  TE_DEVICE auto find_seen(const Work<Config> &work, const Steps &steps) const {
    return SeenSteps(block_mask, steps.count, [&](int step) {
      return block_mask.template summarize<kQueries, kKeys>(
          work.sequence, head_of(work), first_query(work) + kQueries, steps.first_key(step - 1));
    });
  }

  TE_DEVICE void produce(TensorMapRef query, TensorMapRef key, TensorMapRef value,
                         u32 *counter) const {
    const WorkQueue<Config, kQueries, Config::kHeads * kSplits, false> queue(sequences, counter);
    u32 use = 0;
    for (u32 item = 0;; ++item) {
      const Work<Config> work = queue.draw();
      const Steps steps(work);
      auto seen = find_seen(work, steps);
      int step = seen.from(0);
      QueryRing::await_empty(item);
      if (elect_one_lane()) {
        shared_work(item) = work;
        QueryRing::full(item).arrive_expecting(step < steps.count ? Queries::kBytes : 0);
        if (step < steps.count)
          Queries{QueryRing::address(item)}.load(query, work.sequence.queries, head_of(work),
                                                 first_query(work), QueryRing::full(item));
      }
      if (work.tile < 0)
        return;
      if (step >= steps.count)
        continue;

      const int head = head_of(work) / (Config::kHeads / Config::kKvHeads);
      const Span<int> &span = work.sequence.keys;
      // The keys of a step are needed with the values of the one before.
      load<KeyRing, Keys>(key, span, head, steps.first_key(step), use);
      TE_NO_UNROLL
      for (int next; step < steps.count; step = next, ++use) {
        next = seen.from(step + 1);
        if (next < steps.count)
          load<KeyRing, Keys>(key, span, head, steps.first_key(next), use + 1);
        load<ValueRing, Values>(value, span, head, steps.first_key(step), use);
      }
    }
  }

  template <class Stages, class Tile>
  static TE_DEVICE void load(TensorMapRef map, const Span<int> &span, int head, int first,
                             u32 use) {
    Stages::await_empty(use);
    if (elect_one_lane()) {
      Stages::full(use).arrive_expecting(Tile::kBytes);
      Tile{Stages::address(use)}.load(map, span, head, first, Stages::full(use));
    }
  }

  TE_DEVICE void consume(int group) const {
    if (group == kGroups - 1)
      arrive_at<2 * kWarpGroup>(kFirstTurn);
    u32 use = 0;
    for (u32 item = 0;; ++item) {
      QueryRing::await_full(item);
      const Work<Config> work = shared_work(item);
      if (work.tile < 0)
        break;
      float sums[Config::kValueSize / 2] = {};
      OnlineSoftmax<Config> softmax;
      attend(work, group, item, use, softmax, sums);
      if constexpr (kSplits > 1)
        store_part(work, group, softmax, sums);
      else
        store(work, group, softmax, sums);
    }
    if (group == 0)
      wait_at<2 * kWarpGroup>(kFirstTurn);
  }

  // The scores of a step are started before the values of the one before are added, so that its
  // softmax also runs beside the warpgroup's own product.
  TE_DEVICE void attend(const Work<Config> &work, int group, u32 item, u32 &use,
                        OnlineSoftmax<Config> &softmax,
                        float (&sums)[Config::kValueSize / 2]) const {
    const Steps steps(work);
    auto seen = find_seen(work, steps);
    int step = seen.from(0), key = steps.first_key(step);
    if (step >= steps.count)
      return QueryRing::release(item);
    const int query = first_query(work) + 64 * group;
    const int diagonal = query + work.sequence.shift();
    auto pair = [&](int row, int column) {
      return work.sequence.pair(head_of(work), query + row, key + column);
    };
    float scores[kKeys / 2];
    u32 weights[kKeys / 4];
    auto start_scores = [&] {
      start_dots(scores, Queries{QueryRing::address(item)}, 64 * group,
                 Keys{KeyRing::address(use)});
    };
    auto weigh = [&](u64 kept) {
      pin<kKeys / 2>(scores);
      KeyRing::release(use);
      if constexpr (Config::kModifiesScores) {
        TE_UNROLL
        for (int index = 0; index < kKeys / 2; ++index)
          scores[index] =
              to_log2(regions.modify(scores[index], pair(row_of(index), column_of(index))).score);
      }
      if (seen.is_partial(step))
        keep_only(scores, find_elements<kKeys / 2>([&](int row, int column) {
                    return regions.sees(pair(row, column));
                  }),
                  minus_infinity());
      mask_band<Config::kLeft, Config::kRight>(scores, diagonal - key, -key, minus_infinity());
      const bool moves = softmax.weigh(scores);
      if constexpr (Config::kThreshold > 0)
        keep_only(scores, kept, 0);
      pin<kKeys / 2>(scores);
      return moves;
    };

    KeyRing::await_full(use);
    start_scores();
    u64 kept = draw(work, query, key);
    wgmma_wait<0>();
    weigh(kept);
    pack<T>(scores, weights);
    ValueRing::await_full(use);
    TE_NO_UNROLL
    while ((step = seen.from(step + 1)) < steps.count) {
      ++use;
      key = steps.first_key(step);
      KeyRing::await_full(use);
      wait_at<2 * kWarpGroup>(kFirstTurn + group);
      start_scores();
      start_weighted_sums(sums, weights, Values{ValueRing::address(use - 1)});
      arrive_at<2 * kWarpGroup>(kFirstTurn + (group + 1) % kGroups);
      kept = draw(work, query, key);
      wgmma_wait<1>();
      const bool moves = weigh(kept);
      // This branch also keeps ptxas from moving the next wait in front of the exponentials.
      ValueRing::await_full(use);
      wgmma_wait<0>();
      pin<Config::kValueSize / 2>(sums);
      pin<kKeys / 4>(weights);
      ValueRing::release(use - 1);
      if (moves)
        softmax.rescale(sums);
      pack<T>(scores, weights);
    }
    QueryRing::release(item);
    start_weighted_sums(sums, weights, Values{ValueRing::address(use)});
    wgmma_wait<0>();
    pin<Config::kValueSize / 2>(sums);
    ValueRing::release(use++);
  }

  TE_DEVICE u64 draw(const Work<Config> &work, int query, int key) const {
    if constexpr (Config::kThreshold == 0)
      return 0;
    else
      return draw_for_queries<Config::kThreshold, kKeys>(RandomBits(seed, 0), key, [&](int row) {
        return u32(sequences.statistic(work.sequence, head_of(work), most(query + row, 0)));
      });
  }

  TE_DEVICE void store(const Work<Config> &work, int group, const OnlineSoftmax<Config> &softmax,
                       const float (&sums)[Config::kValueSize / 2]) const {
    constexpr int kHeads = Config::kHeads, kSize = Config::kValueSize;
    const Span<int> &span = work.sequence.queries;
    T *head = static_cast<T *>(output) + (i64(span.first) * kHeads + work.head) * kSize;
    TE_UNROLL
    for (int row = 0; row < 2; ++row) {
      const int query = first_query(work) + 64 * group + own_row() + 8 * row;
      const auto [factor, statistic] = softmax.finish(row);
      store_row(head + i64(query) * kHeads * kSize, query >= 0, sums, row,
                factor * Config::kKeptFactor);
      if (query >= 0 && own_column() == 0)
        log_sum_exp[sequences.statistic(work.sequence, work.head, query)] = statistic;
    }
    if constexpr (Config::kPacked || Config::kHasLengths) {
      const Range<int> padding = padding_of<kQueries>(span, work.tile);
      const int thread = thread_index() - kWarpGroup;
      clear_rows<kMathWarps * kWarp, kSize, kHeads>(head, padding, thread);
      if (thread < padding.size())
        log_sum_exp[sequences.statistic(work.sequence, work.head, padding.begin + thread)] = 0;
    }
  }

  TE_DEVICE void store_part(const Work<Config> &work, int group,
                            const OnlineSoftmax<Config> &softmax,
                            const float (&sums)[Config::kValueSize / 2]) const {
    const Parts<Config> parts{static_cast<float *>(output), log_sum_exp};
    TE_UNROLL
    for (int row = 0; row < 2; ++row) {
      const int query = first_query(work) + 64 * group + own_row() + 8 * row;
      const auto [factor, statistic] = softmax.finish(row);
      if (query < 0)
        continue;
      const i64 part = sequences.statistic(work.sequence, head_of(work), query) * kSplits +
                       work.head / Config::kHeads;
      TE_UNROLL
      for (int index = 2 * row; index < Config::kValueSize / 2; index += index % 2 ? 3 : 1)
        parts.output(part)[column_of(index)] = sums[index] * factor * Config::kKeptFactor;
      if (own_column() == 0)
        parts.log_sum_exps[part] = factor == 0 ? minus_infinity() : statistic;
    }
  }

  const Sequences<Config> &sequences;
  const Regions &regions;
  const BlockMask<Config> block_mask;
  const i64 *seed;
  void *output;
  float *log_sum_exp;
};

} // namespace te::attention

namespace te {

// `counter` starts at zero. Any buffer may stand in for an operand that the attention lacks.
template <class Config, class Variations, class T, class... Captured>
TE_DEVICE void attention_forward(u32, TensorMapRef query, TensorMapRef key, TensorMapRef value,
                                 const void *query_offsets, const void *key_offsets,
                                 const void *query_lengths, const void *key_lengths,
                                 const void *seed, const void *cells, T *output, float *log_sum_exp,
                                 i32 *counter, i64 batch, i64 query_length, i64 key_length,
                                 i64 offset_count, const Captured *...captures) {
  const attention::Sequences<Config> sequences(query_offsets, key_offsets, query_lengths,
                                               key_lengths, batch, query_length, key_length,
                                               offset_count);
  const attention::Regions<Config, Variations, Captured...> regions(sequences, captures...);
  attention::Forward(sequences, regions, attention::BlockMask<Config>::of(cells, sequences),
                     static_cast<const i64 *>(seed), output, log_sum_exp)
      .run(query, key, value, reinterpret_cast<u32 *>(counter));
}

} // namespace te
