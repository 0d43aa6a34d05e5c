// The warps of a generated GEMM that multiply.

#pragma once

#include "ring.cuh"
#include "wgmma.cuh"

namespace te::hopper {

// The work of one math warp: 16 rows of each tile.
template <class Gemm>
class Multiplier {
public:
  TE_DEVICE Multiplier(const Problem<Gemm> &problem, int warp) : problem(problem), warp(warp) {}

  TE_DEVICE void run() {
    u32 parity = 1;
    if (kTakesTurns && warp / 4 == 1)
      arrive_at<kMathWarps * kWarp>(kFirstTurn);
    for_each_tile(problem, [&](const Place &place) {
      const int stages = ring.count_stages(place.depth);
      Sums sums;
      if (Gemm::kSplit || stages == 0) {
        TE_UNROLL
        for (float &sum : sums)
          sum = 0;
      }
      // Without terms, a scale may be anything.
      const float factor = stages > 0 ? problem.factor(place.group) : 1.0f;
      Bias bias = {};
      if constexpr (Gemm::kHasBias && !is_same<Result, float>)
        load_bias(bias, place);
      if constexpr (Gemm::kSplit)
        accumulate_split(sums, stages,
                         place.group * problem.b_scales.group_stride +
                             place.first_term / ring.kStageDepth);
      else
        accumulate_fast(sums, stages);
      ring.tile_empty().wait(parity);
      parity ^= 1;
      if constexpr (is_same<Result, float>)
        hand_over(sums, factor, place);
      else
        hand_over(sums, factor, bias);
      publish_to_copies();
      ring.tile_full().arrive();
    });
    if (kTakesTurns && warp / 4 == 0)
      wait_at<kMathWarps * kWarp>(kFirstTurn);
  }

private:
  using Result = typename Gemm::Result;
  using Sums = float[Gemm::kTileColumns / 2];
  // Word w of lane l holds the tile's columns 64 * w + 2 * l and the next.
  using Bias = u32[Gemm::kTileColumns / 64];
  static constexpr int kHalf = Pipeline<Gemm>::kHalf;

  static constexpr bool kByRows = Gemm::kScaling == Scaling::rows_by_rows;

  // For this thread's two rows, in each half of the tile that 128 columns hold.
  struct RowScales {
    float of[128 / kHalf][2];
  };

  // Making the two warpgroups start their products in turn gained 5% with these scales, and nothing
  // with any others. Sections use the lower barriers.
  static constexpr bool kTakesTurns = Gemm::kScaling == Scaling::rows_by_blocks;
  static constexpr int kFirstTurn = 14;

  static TE_DEVICE u32 lane() { return u32(thread_index()) % kWarp; }

  // Starts the products of the present stage, for the tile's columns from `column` on.
  template <int Count>
  TE_DEVICE void start_products(float (&sums)[Count], int column, bool adds) const {
    constexpr int kWidth = Roles<Gemm>::kProductColumns;
    const u32 stage = ring.stage * (ring.kStageBytes / 16);
    const u32 a = first_a + stage, b = first_b + stage + column * kStageDepthBytes / 16;
    pin(sums);
    if constexpr (kTakesTurns)
      wait_at<kMathWarps * kWarp>(kFirstTurn + warp / 4);
    begin_products();
    TE_UNROLL
    for (int step = 0; step < 4; ++step) {
      // A step is 32 bytes along each row, or 16 rows of a transposed operand.
      const u32 along = step * 32 / 16, down = step * 16 * kStageDepthBytes / 16;
      const u32 of_b = b + (Gemm::kBTransposed ? down : along);
      if constexpr (Gemm::kHoldsA) {
        multiply_held<Gemm>(sums, held[step], of_b, step > 0);
      } else {
        TE_UNROLL
        for (int first = 0; first < 2 * Count; first += kWidth)
          multiply<Gemm, kWidth>(sums + first / 2, a + (Gemm::kATransposed ? down : along),
                                 of_b + first * kStageDepthBytes / 16, adds || step > 0);
      }
    }
    commit_products();
    if constexpr (kTakesTurns)
      arrive_at<kMathWarps * kWarp>(kFirstTurn + 1 - warp / 4);
  }

  static TE_DEVICE void release(Barrier empty) {
    if constexpr (kBlockScaled<Gemm>)
      __syncwarp();
    if (lane() < Gemm::kCluster)
      empty.arrive_in(lane());
  }

  // The tensor cores keep the whole sum, and a stage is released while the next one runs.
  TE_DEVICE void accumulate_fast(Sums &sums, int stages) {
    Barrier previous = {};
    TE_NO_UNROLL
    for (int block = 0; block < stages; ++block, ring.advance()) {
      ring.full().wait(ring.parity);
      start_products(sums, 0, block > 0);
      wait_for_products<1>();
      if (block > 0)
        release(previous);
      previous = ring.empty();
    }
    wait_for_products<0>();
    pin(sums);
    if (stages > 0)
      release(previous);
  }

  // Each stage's sums are added in full FP32, 128 columns at a time, while the other warpgroup
  // has the tensor cores.
  TE_DEVICE void accumulate_split(Sums &sums, int stages, int first_square) {
    if (stages > 0) {
      ring.full().wait(ring.parity);
      hold_a(ring);
    }
    TE_NO_UNROLL
    for (int block = 0; block < stages; ++block, ring.advance()) {
      Pipeline<Gemm> next = ring;
      next.advance();
      TE_UNROLL
      for (int column = 0; column < Gemm::kTileColumns; column += 128) {
        const bool is_last = column + 128 == Gemm::kTileColumns;
        start_products(terms, column, false);
        // Here the wait is hidden behind the products.
        if (is_last && block + 1 < stages)
          next.full().wait(next.parity);
        const RowScales scales = load_row_scales(column, first_square + block);
        wait_for_products<0>();
        pin(terms);
        if (is_last && !kByRows)
          release(ring.empty());
        if (is_last && block + 1 < stages)
          hold_a(next);
        add_terms(sums, column, scales);
        if (is_last && kByRows)
          release(ring.empty());
        pin(sums);
      }
    }
  }

  // Brings this warp's rows of `a` into registers, so that they are read once for both halves.
  TE_DEVICE void hold_a(const Pipeline<Gemm> &from) {
    if constexpr (Gemm::kHoldsA) {
      const u32 row = 16 * warp + lane() % 16;
      const u32 first = from.a() + row * kStageDepthBytes + (lane() / 16 ^ row % 8) * 16;
      TE_UNROLL
      for (int step = 0; step < 4; ++step)
        load_matrices(first ^ step * 32, held[step]);
    }
  }

  // A stage holds four square blocks' scales, of which `square` picks one.
  TE_DEVICE RowScales load_row_scales(int column, int square) const {
    RowScales scales = {};
    if constexpr (kBlockScaled<Gemm>) {
      TE_UNROLL
      for (int index = 0; index < 2 * 128 / kHalf; ++index) {
        int half = index / 2, row = index % 2;
        float scale = load_shared(ring.a_scales() + 4 * (16 * warp + 8 * row + lane() / 4));
        if constexpr (!kByRows)
          scale *= load_shared(ring.b_scales(column / kHalf + half) + 4 * (square & 3));
        scales.of[half][row] = scale;
      }
    }
    return scales;
  }

  TE_DEVICE void add_terms(Sums &sums, int column, const RowScales &scales) const {
    TE_UNROLL
    for (int vector = 0; vector < 16; ++vector) {
      float of_columns[2];
      if constexpr (kByRows)
        load_shared(ring.b_scales(0) + 4 * (column + 8 * vector + lane() % 4 * 2), of_columns);
      TE_UNROLL
      for (int index = 0; index < 4; ++index) {
        float term = terms[4 * vector + index], &sum = sums[column / 2 + 4 * vector + index];
        if constexpr (kByRows)
          term *= of_columns[index % 2];
        if constexpr (kBlockScaled<Gemm>)
          sum = fmaf(term, scales.of[8 * vector / kHalf][index / 2], sum);
        else
          sum += term;
      }
    }
  }

  TE_DEVICE void load_bias(Bias &bias, const Place &place) const {
    TE_UNROLL
    for (int first = 0; first < Gemm::kTileColumns; first += 64) {
      int column = place.halves[first / kHalf] + first % kHalf + 2 * int(lane());
      bias[first / 64] = join_halves(problem.bias_at(place.group, column).bits,
                                     problem.bias_at(place.group, column + 1).bits);
    }
  }

  // In FP32, for which a bias is too rare to be loaded ahead.
  TE_DEVICE void hand_over(const Sums &sums, float factor, const Place &place) const {
    const u32 start = ring.base + Product<Gemm>::position(16 * warp + lane() / 4, lane() % 4 * 2);
    TE_UNROLL
    for (int first = 0; first < Gemm::kTileColumns; first += kVector) {
      const int column = place.halves[first / kHalf] + first % kHalf + int(lane() % 4 * 2);
      auto finish = [&](int index) {
        return fmaf(sums[first / 2 + index], factor,
                    widen(problem.bias_at(place.group, column + index % 2)));
      };
      store_shared(start + 4 * first, finish(0), finish(1));
      store_shared(start + 4 * first + 8 * Product<Gemm>::kRowBytes, finish(2), finish(3));
    }
  }

  TE_DEVICE void hand_over(const Sums &sums, float factor, const Bias &bias) const {
    const u32 start =
        ring.base + Product<Gemm>::position(16 * warp + lane() % 16, lane() / 16 * kVector);
    TE_UNROLL
    for (int first = 0; first < Gemm::kTileColumns / kVector; first += 2) {
      u32 pairs[4];
      TE_UNROLL
      for (int vector = first; vector < first + 2; ++vector) {
        Vector<Result> added;
        if constexpr (Gemm::kHasBias)
          added.words[0] = __shfl_sync(~0u, bias[vector / 8], vector % 8 * 4 + lane() % 4);
        auto finish = [&](int index) {
          float sum = sums[4 * vector + index];
          return Gemm::kHasBias ? fmaf(sum, factor, added.widened(index % 2)) : sum * factor;
        };
        pairs[2 * (vector - first)] = pack_pair<Result>(finish(0), finish(1));
        pairs[2 * (vector - first) + 1] = pack_pair<Result>(finish(2), finish(3));
      }
      store_matrices(start + first * sizeof(Vector<Result>), pairs);
    }
  }

  const Problem<Gemm> &problem;
  const int warp;
  Pipeline<Gemm> ring;
  const u32 first_a = describe_rows(ring.a() + warp / 4 * 64 * kStageDepthBytes) +
                      Gemm::kATransposed * kTransposedBoxes;
  const u32 first_b = describe_rows(ring.b(0)) + Gemm::kBTransposed * kTransposedBoxes;
  u32 held[4][4];
  float terms[64];
};

} // namespace te::hopper
