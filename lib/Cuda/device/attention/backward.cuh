// The backward pass of attention on sm_90a. A CTA stays on its multiprocessor, and takes one tile
// of keys after another. It goes through the queries that see them, of all heads that share them:
//
//   producer  one warp draws the tiles, and keeps a ring of queries and their gradients filled;
//   math      two warpgroups multiply (backward_math.cuh or backward_wide.cuh);
//   adders    one or two warps add their gradient of the queries to an FP32 sum in memory;
//   clearer   one warp clears the rows of that sum that no tile reaches.

#pragma once

#include "attention/backward_math.cuh"
#include "attention/backward_wide.cuh"

namespace te::attention {

template <class Config>
class Backward : BackwardLayout<Config> {
  using Layout = BackwardLayout<Config>;
  using Layout::kKeys, Layout::kQueries, Layout::kKeySize, Layout::kAdders, Layout::kSquares;
  using typename Layout::KeyRing, typename Layout::QueryRing, typename Layout::ScoreRing,
      typename Layout::SquareRing;
  using typename Layout::Steps;

public:
  static constexpr int kRegistersAtLaunch = 168, kMathRegisters = 240;
  static constexpr int kOtherRegisters = 3 * kRegistersAtLaunch - 2 * kMathRegisters;

  TE_DEVICE Backward(const Sequences<Config> &sequences, const BlockMask<Config> &block_mask)
      : sequences(sequences), block_mask(block_mask) {}

  static TE_DEVICE void initialize() {
    constexpr int kMathWarps = 8;
    KeyRing::initialize(1, (kMathWarps + kAdders) * kWarp);
    QueryRing::initialize(1 + kWarp, kMathWarps * kWarp);
    ScoreRing::initialize(kKeys / 64 * kWarpGroup, 4 * kAdders);
    SquareRing::initialize(kWarpGroup, kWarp);
    publish_to_copies();
  }

  TE_DEVICE void produce(TensorMapRef query, TensorMapRef key, TensorMapRef value,
                         TensorMapRef grad, const float *log_sum_exp, const float *deltas,
                         const float *log_sum_exp_grad, u32 *counter) const {
    const WorkQueue<Config, kKeys, Config::kKvHeads, true> queue(sequences, counter);
    u32 use = 0;
    for (u32 item = 0;; ++item) {
      const Work<Config> work = queue.draw();
      const Steps steps(work);
      auto seen = Layout::find_seen(block_mask, work, steps);
      int step = seen.from(0);
      KeyRing::await_empty(item);
      if (elect_one_lane()) {
        Layout::shared_work(item) = work;
        const Barrier full = KeyRing::full(item);
        full.arrive_expecting(step < steps.count ? KeyRing::kStageBytes : 0);
        if (step < steps.count) {
          const int first = Layout::first_key(work);
          Layout::keys(item).load(key, work.sequence.keys, work.head, first, full);
          Layout::values(item).load(value, work.sequence.keys, work.head, first, full);
        }
      }
      if (work.tile < 0)
        return;

      TE_NO_UNROLL
      for (; step < steps.count; step = seen.from(step + 1), ++use) {
        const int first = steps.first_query(step), head = Steps::head(work.head, step);
        const Span<int> &span = work.sequence.queries;
        const int own = first + lane_index();
        const float *delta = deltas + i64(span.first + own) * Config::kHeads + head;
        float statistics[kQueries / kWarp], own_deltas[kQueries / kWarp];
        TE_UNROLL
        for (int part = 0; part < kQueries / kWarp; ++part) {
          // A query before the first gets probabilities of zero.
          statistics[part] = -minus_infinity();
          own_deltas[part] = 0;
          if (own + part * kWarp < 0)
            continue;
          const i64 place = sequences.statistic(work.sequence, head, own + part * kWarp);
          statistics[part] = log_sum_exp[place];
          own_deltas[part] = delta[part * kWarp * Config::kHeads];
          if constexpr (Config::kHasLogSumExpGrad)
            own_deltas[part] -= log_sum_exp_grad[place];
        }
        QueryRing::await_empty(use);
        if (elect_one_lane()) {
          const Barrier full = QueryRing::full(use);
          full.arrive_expecting(QueryRing::kStageBytes);
          Layout::queries(use).load(query, span, head, first, full);
          Layout::grads(use).load(grad, span, head, first, full);
        }
        TE_UNROLL
        for (int part = 0; part < kQueries / kWarp; ++part) {
          const u32 address = Layout::statistic(use, lane_index()) + 4 * part * kWarp;
          store_shared(address, statistics[part] * -kLog2E);
          store_shared(address + 4 * kQueries, own_deltas[part]);
        }
        QueryRing::full(use).arrive();
      }
    }
  }

  // The first tile of keys that reaches a square stores it, and the others wait for that. Under
  // `kDeterministic` each waits for the one before it. Each was drawn after the one that it waits
  // for, so that one is running or done. A hidden step passes its turn on.
  TE_DEVICE void add_query_grads(int adder, TensorMapRef map, float *sums, u32 *semaphores) const {
    u32 turn = adder;
    for (u32 item = 0;; ++item) {
      KeyRing::await_full(item);
      const Work<Config> work = Layout::shared_work(item);
      if (work.tile < 0)
        return;
      KeyRing::release(item);
      const Sequence<Config> &sequence = work.sequence;
      const Steps steps(work);
      auto seen = Layout::find_seen(block_mask, work, steps);
      TE_NO_UNROLL
      for (int step = 0, next = seen.from(0); step < steps.count; ++step) {
        const int first = steps.first_query(step), head = Steps::head(work.head, step);
        u32 *semaphore = nullptr;
        int rank = 0;
        if constexpr (Config::kDeterministic || kFirstStores) {
          const int slot = sequence.queries.first / kQueries + sequence.index +
                           (sequence.queries.length - first) / kQueries - 1;
          const int earliest = sequence.keys_of(first, kQueries).begin;
          semaphore = semaphores + (i64(slot) * Config::kHeads + head) * 2 + adder;
          rank = work.tile - (earliest + Layout::missing_keys(sequence)) / kKeys;
          if (rank > 0)
            await_turn(semaphore, Config::kDeterministic ? rank : 1);
        }
        const bool stores = kFirstStores && rank == 0;
        if (step == next) {
          TE_NO_UNROLL
          for (int own = 0; own < kSquares / kAdders; ++own, turn += kAdders) {
            SquareRing::await_full(turn);
            add_square(map, sums, SquareRing::address(turn), sequence.queries.first,
                       first + Layout::square_row(adder + own),
                       head * kKeySize + Layout::square_column(adder + own), stores);
            SquareRing::release(turn);
          }
          next = seen.from(step + 1);
        }
        sync_warp();
        if ((Config::kDeterministic || stores) && lane_index() == 0)
          pass_turn(semaphore, rank + 1);
      }
    }
  }

  // Those are padding, and queries that see no key. A tile may store the same zeros.
  TE_DEVICE void clear_unreached(float *sums) const {
    const Side<Config> &side = sequences.queries;
    const int slots = kFirstStores ? side.template count_slots<kQueries>() : 0;
    TE_NO_UNROLL
    for (int slot = int(cta_index()); slot < slots; slot += int(cta_count())) {
      const Sequence<Config> sequence = sequences.at(side.template owner_of<kQueries>(slot));
      const Range<int> reached = sequence.queries_of(0, sequence.keys.length);
      const int first = (slot - side.template first_slot<kQueries>(sequence.index)) * kQueries;
      constexpr int kColumns = Config::kHeads * kKeySize;
      TE_NO_UNROLL
      for (int row = first; row < least(first + kQueries, sequence.queries.room); ++row)
        if (!reached.contains(row))
          clear_rows<kWarp, kColumns, 1>(sums + i64(sequence.queries.first) * kColumns,
                                         {row, row + 1}, lane_index());
    }
  }

private:
  // A region `mask` may hide a square from its first tile, so the sum then comes cleared.
  static constexpr bool kFirstStores = !Config::kMasks;

  // TMA cannot leave out the first rows of a box, so the lanes add a partial square themselves.
  static TE_DEVICE void add_square(TensorMapRef map, float *sums, u32 square, int first_row,
                                   int query, int column, bool stores) {
    constexpr u32 kBoxBytes = 64 * kRowBytes;
    const int lane = lane_index();
    if (query < 0) {
      TE_NO_UNROLL
      for (int row = lane / 16 - query; row < 64; row += 2) {
        float *target = sums + i64(first_row + query + row) * Config::kHeads * kKeySize + column +
                        lane % 16 * 4;
        constexpr u32 kZeros[4] = {};
        store_if<4>(stores, target, kZeros);
        add_four(target, square + lane % 16 / 8 * kBoxBytes + swizzle(row, lane % 8 * 16));
      }
      if (Config::kDeterministic || stores)
        fence_device();
    } else if (lane == 0) {
      // Here this holds up no product.
      publish_to_copies();
      TE_UNROLL
      for (int box = 0; box < 2; ++box) {
        if (stores)
          store_box(map, column + 32 * box, first_row + query, square + box * kBoxBytes);
        else
          add_box(map, column + 32 * box, first_row + query, square + box * kBoxBytes);
      }
      await_copies_out();
    }
  }

  const Sequences<Config> &sequences;
  const BlockMask<Config> &block_mask;
};

} // namespace te::attention

namespace te {

// `deltas` has the product of `grad` and the output for each head of each row. `terms` and
// `counters` start at zero, and so does `query_sums` if there is a region `mask`. That ends as the
// queries' gradient before it is scaled. Any buffer may stand in for an operand that the attention
// lacks.
template <class Config, class Variations, class T, class... Captured>
TE_DEVICE void
attention_backward(u32, TensorMapRef query, TensorMapRef key, TensorMapRef value, TensorMapRef grad,
                   TensorMapRef query_sums_map, const void *query_offsets, const void *key_offsets,
                   const void *query_lengths, const void *key_lengths, const void *seed,
                   const void *cells, const float *log_sum_exp, const float *deltas,
                   const void *log_sum_exp_grad, float *query_sums, T *key_grad, T *value_grad,
                   void *terms, i32 *counters, i64 batch, i64 query_length, i64 key_length,
                   i64 offset_count, const Captured *...captures) {
  using namespace attention;
  using Roles = Backward<Config>;
  const Sequences<Config> sequences(query_offsets, key_offsets, query_lengths, key_lengths, batch,
                                    query_length, key_length, offset_count);
  const auto block_mask = BlockMask<Config>::of(cells, sequences);
  if (thread_index() == 0)
    Roles::initialize();
  sync_cta();
  const int warp = warp_index();
  if (warp < 4) {
    set_registers<Roles::kRegistersAtLaunch, Roles::kOtherRegisters>();
    auto *counter = reinterpret_cast<u32 *>(counters);
    if (warp == 0)
      Roles(sequences, block_mask)
          .produce(query, key, value, grad, log_sum_exp, deltas,
                   static_cast<const float *>(log_sum_exp_grad), counter);
    else if (warp <= BackwardLayout<Config>::kAdders)
      Roles(sequences, block_mask)
          .add_query_grads(warp - 1, query_sums_map, query_sums, counter + 1);
    else if (warp == 3)
      Roles(sequences, block_mask).clear_unreached(query_sums);
  } else {
    set_registers<Roles::kRegistersAtLaunch, Roles::kMathRegisters>();
    const Regions<Config, Variations, Captured...> regions(sequences, captures...);
    const ScoreGradient gradient(sequences, regions, static_cast<const i64 *>(seed),
                                 static_cast<float *>(terms));
    if constexpr (BackwardLayout<Config>::kIsWide)
      WideBackwardMath(block_mask, gradient, warp / 4 - 1).run(key_grad, value_grad);
    else
      BackwardMath(block_mask, gradient, warp / 4 - 1).run(key_grad, value_grad);
  }
}

} // namespace te
