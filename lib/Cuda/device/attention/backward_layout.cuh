// What the three roles in the backward pass of attention share.

#pragma once

#include "attention/block_mask.cuh"
#include "attention/operands.cuh"
#include "attention/work.cuh"

namespace te::attention {

template <class Config>
struct BackwardLayout {
  using T = typename Config::Element;
  static constexpr int kKeySize = Config::kKeySize, kValueSize = Config::kValueSize;
  static constexpr int kQueries = Config::kTileQueries, kKeys = Config::kTileKeys;
  static constexpr int kGroup = Config::kHeads / Config::kKvHeads;
  // Whether both warpgroups have the same keys, as in backward_wide.cuh.
  static constexpr bool kIsWide = kKeys == 64;
  static_assert(kIsWide ? kQueries == 64
                        : kKeys == 128 && kKeySize == kValueSize && kQueries * kKeySize == 8192);

  // A step's gradient of the queries is made in squares of 64. Each warpgroup that makes some has
  // an adder.
  static constexpr int kAdders = kIsWide ? 1 : 2, kSquares = kQueries * kKeySize / (64 * 64);
  static constexpr u32 kSquareBytes = 64 * 64 * 4;
  static TE_DEVICE int square_row(int square) { return kQueries > 64 ? 64 * square : 0; }
  static TE_DEVICE int square_column(int square) { return kKeySize > 64 ? 64 * square : 0; }

  using Keys = Operand<T, kKeys, kKeySize>;
  using Values = Operand<T, kKeys, kValueSize>;
  using Queries = Operand<T, kQueries, kKeySize>;
  using Grads = Operand<T, kQueries, kValueSize>;
  // Transposed, with a row for each key.
  using ScoreGrads = Operand<T, kKeys, kQueries>;

  // A query's log-sum-exp, in units of log2 and negated, and its delta.
  static constexpr u32 kStatisticBytes = 2 * kQueries * 4, kFirstStatistic = 512;
  static constexpr u32 kFirstBox =
      (kFirstStatistic + Config::kStages * kStatisticBytes + 1023) / 1024 * 1024;

  // Keys and then values; queries and then the output's gradient.
  using KeyRing = Ring<Config::kKeyStages, kFirstBox, Keys::kBytes + Values::kBytes, 0>;
  using QueryRing =
      Ring<Config::kStages, KeyRing::kEnd, Queries::kBytes + Grads::kBytes, KeyRing::kBarriersEnd>;
  using ScoreRing =
      Ring<Config::kScoreStages, QueryRing::kEnd, ScoreGrads::kBytes, QueryRing::kBarriersEnd>;
  // Two adders each use only the stage of their own number.
  using SquareRing =
      Ring<Config::kSquareStages, ScoreRing::kEnd, kSquareBytes, ScoreRing::kBarriersEnd>;
  static_assert(kIsWide || Config::kSquareStages == kAdders);
  static_assert(SquareRing::kEnd <= Config::kSharedBytes,
                "the compiler granted too little shared memory");

  static TE_DEVICE Keys keys(u32 item) { return {KeyRing::address(item)}; }
  static TE_DEVICE Values values(u32 item) { return {KeyRing::address(item) + Keys::kBytes}; }
  static TE_DEVICE Queries queries(u32 use) { return {QueryRing::address(use)}; }
  static TE_DEVICE Grads grads(u32 use) { return {QueryRing::address(use) + Queries::kBytes}; }

  // It travels with the keys.
  static TE_DEVICE Work<Config> &shared_work(u32 item) {
    return *reinterpret_cast<Work<Config> *>(shared_memory() + SquareRing::kBarriersEnd +
                                             KeyRing::stage(item) * kWorkBytes);
  }

  // A thread has two of every eight queries, and finds four of them side by side.
  static TE_DEVICE u32 statistic(u32 use, u32 query) {
    return shared_address(shared_memory()) + kFirstStatistic +
           QueryRing::stage(use) * kStatisticBytes +
           4 * (query / 16 * 16 + query % 8 / 2 * 4 + query / 8 % 2 * 2 + query % 2);
  }

  // The zeros that fill up the first tile of keys.
  static TE_DEVICE int missing_keys(const Sequence<Config> &sequence) {
    return -sequence.keys.length & (kKeys - 1);
  }

  static TE_DEVICE int first_key(const Work<Config> &work) {
    return work.tile * kKeys - missing_keys(work.sequence);
  }

  // The steps of a tile of keys. They go back from the last query unless it `rises`, and take the
  // heads of the group at each place. All tiles of a sequence then want the same queries at about
  // the same time, and a tile that waits for its turn at them follows the one before it closely.
  struct Steps {
    int count;
    // The first query of the first step, and how it moves.
    int start, stride;

    TE_DEVICE explicit Steps(const Work<Config> &work) {
      const int length = work.sequence.queries.length;
      const Range<int> seeing = work.sequence.queries_of(first_key(work), kKeys);
      const int end = length - (length - seeing.end) / kQueries * kQueries;
      count = seeing.size() > 0 ? (end - seeing.begin + kQueries - 1) / kQueries * kGroup : 0;
      start = end - (work.rises ? count / kGroup : 1) * kQueries;
      stride = work.rises ? kQueries : -kQueries;
    }

    TE_DEVICE int first_query(int step) const { return start + int(u32(step) / kGroup) * stride; }
    static TE_DEVICE int head(int kv_head, int step) {
      return kv_head * kGroup + int(u32(step) % kGroup);
    }
  };

  static TE_DEVICE auto find_seen(const BlockMask<Config> &block_mask, const Work<Config> &work,
                                  const Steps &steps) {
    return SeenSteps(block_mask, steps.count, [&](int step) {
      return block_mask.template summarize<kQueries, kKeys>(
          work.sequence, Steps::head(work.head, step), steps.first_query(step) + kQueries,
          first_key(work) + kKeys);
    });
  }
};

} // namespace te::attention
