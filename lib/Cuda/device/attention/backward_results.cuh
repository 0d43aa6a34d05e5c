// How the results of the math warpgroups leave their registers, in the backward pass of attention.

#pragma once

#include "attention/backward_layout.cuh"

namespace te::attention {

template <class Config>
struct BackwardResults : BackwardLayout<Config> {
  using Layout = BackwardLayout<Config>;
  using Layout::kKeys, Layout::kQueries;
  using typename Layout::Keys, typename Layout::ScoreGrads, typename Layout::ScoreRing,
      typename Layout::SquareRing, typename Layout::T;

  // The gradient of the scores of 64 keys, from `first_row` on.
  static TE_DEVICE void share(const u32 (&score_grads)[kQueries / 4], int first_row, u32 use) {
    const int lane = lane_index(), row = first_row + own_row() - lane / 4 + lane % 16;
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

  static TE_DEVICE void start_query_grad(float (&square)[32], u32 item, int index, u32 use) {
    const ScoreGrads score_grads{ScoreRing::address(use)};
    Keys keys{Layout::keys(item).address + Layout::square_column(index) / 64 * Keys::kBoxBytes};
    pin<1>(&keys.address);
    ScoreRing::await_full(use);
    wgmma_fence();
    TE_UNROLL
    for (int step = 0; step < kKeys / 16; ++step)
      wgmma<T, T, 64, true, true>(square, score_grads.down(step, Layout::square_row(index)),
                                  keys.down(step), step > 0);
    wgmma_commit();
  }

  // Leaves the square in two boxes of 32 columns. Odd rows go through each box in another order,
  // since they would meet their neighbours in the same banks.
  static TE_DEVICE void hand_over(const float (&square)[32], u32 turn) {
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
    SquareRing::full(turn).arrive();
  }

  // The gradient of 64 keys or values, from `key` on. The `Threads` threads that store this tensor
  // also clear the tile's share of its padding.
  template <int Threads, int Count>
  static TE_DEVICE void store(T *grad, const Span<int> &span, int kv_head, int tile, int key,
                              const float (&sums)[Count], float factor) {
    constexpr int kHeads = Config::kKvHeads, kSize = 2 * Count;
    T *head = grad + (i64(span.first) * kHeads + kv_head) * kSize;
    TE_UNROLL
    for (int row = 0; row < 2; ++row) {
      const int own = key + own_row() + 8 * row;
      store_row(head + i64(own) * kHeads * kSize, own >= 0 && own < span.length, sums, row, factor);
    }
    if constexpr (Config::kPacked || Config::kHasLengths)
      clear_rows<Threads, kSize, kHeads>(head, padding_of<kKeys>(span, tile),
                                         int(u32(thread_index()) % Threads));
  }
};

} // namespace te::attention
