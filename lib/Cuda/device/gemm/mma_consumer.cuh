// The warps of a generated GEMM that multiply.

#pragma once

#include "gemm/ring.cuh"
#include "sm90/wgmma.cuh"

namespace te::hopper {

// The work of one math warp: 16 rows of each tile, in parts of 128 columns.
template <class Gemm>
class MmaConsumer {
public:
  TE_DEVICE MmaConsumer(const Problem<Gemm> &problem, int warp) : problem(problem), warp(warp) {}

  TE_DEVICE void run() {
    u32 parity = 1;
    if (kPingPong && warp / 4 == 1)
      arrive_at<kMathWarps * kWarp>(kPingPongBarrier);
    TileQueue<Gemm>::for_each_tile(problem, [&](const WorkTile &work) {
      const int stages = ring.count_stages(work.k);
      // Without terms, a scale may be anything.
      const float factor = stages > 0 ? problem.factor(work.group) : 1.0f;
      if constexpr (Gemm::kHasBias)
        load_bias(work);
      Acc acc;
      // With `== 0`, ptxas may see a path without products, and then serializes them all.
      if (stages <= 0)
        accumulate_nothing(acc);
      else if constexpr (Gemm::kSplit && kParts == 1 && !kBlockScaled<Gemm>)
        accumulate_narrow(acc, stages);
      else if constexpr (Gemm::kSplit)
        accumulate_split(acc, work, stages);
      else
        accumulate_fast(acc, stages);
      ring.tile_empty().wait(parity);
      parity ^= 1;
      hand_over(acc, factor);
      ring.tile_full().arrive();
    });
    if (kPingPong && warp / 4 == 0)
      wait_at<kMathWarps * kWarp>(kPingPongBarrier);
  }

private:
  using Result = typename Gemm::Result;
  using Acc = float[Gemm::kTileColumns / 2];
  static constexpr int kHalf = Pipeline<Gemm>::kHalf;
  static constexpr int kParts = Gemm::kTileColumns / 128, kLastPart = kParts - 1;
  static constexpr bool kByRows = Gemm::kScaling == Scaling::rows_by_rows;

  // For this thread's two rows, in each half of the tile that a part holds.
  struct RowScales {
    float of[128 / kHalf][2];
  };

  // Two warpgroups that start their products in turn also hand their rows over in turn, while the
  // other has the tensor cores. Split sums stagger them anyway. Tile programs use the lower
  // barriers.
  static constexpr bool kPingPong = !Gemm::kSplit;
  static constexpr int kPingPongBarrier = 14;

  static TE_DEVICE u32 lane() { return u32(thread_index()) % kWarp; }

  // Starts the products of the present stage, for `Parts` parts from `part` on.
  template <int Parts = 1>
  TE_DEVICE void start_mma(float *into, int part, bool adds) const {
    constexpr int kWidth = kLeast<Roles<Gemm>::kMmaColumns, 128 * Parts>;
    const u32 stage = ring.stage * (ring.kStageBytes / 16);
    const u32 a = first_a + stage, b = first_b + stage + part * 128 * kStageKBytes / 16;
    pin<64 * Parts>(into);
    if constexpr (kPingPong)
      wait_at<kMathWarps * kWarp>(kPingPongBarrier + warp / 4);
    wgmma_fence();
    TE_UNROLL
    for (int step = 0; step < 4; ++step) {
      // A step is 32 bytes along each row, or 16 rows of a transposed operand.
      const u32 along = step * 32 / 16, down = step * 16 * kStageKBytes / 16;
      TE_UNROLL
      for (int first = 0; first < 128 * Parts; first += kWidth)
        wgmma<typename Gemm::A, typename Gemm::B, kWidth, Gemm::kATransposed, Gemm::kBTransposed>(
            into + first / 2, a + (Gemm::kATransposed ? down : along),
            b + (Gemm::kBTransposed ? down : along) + first * kStageKBytes / 16, adds || step > 0);
    }
    wgmma_commit();
    if constexpr (kPingPong)
      arrive_at<kMathWarps * kWarp>(kPingPongBarrier + 1 - warp / 4);
  }

  static TE_DEVICE void release(Barrier empty) {
    if constexpr (kBlockScaled<Gemm>)
      __syncwarp();
    if (lane() < Gemm::kCluster)
      empty.arrive_in(lane());
  }

  TE_DEVICE void clear(Acc &acc) const {
    TE_UNROLL
    for (int index = 0; index < 64 * kParts; ++index)
      acc[index] = 0;
  }

  // A tile without terms still takes a stage; see TileQueue.
  TE_DEVICE void accumulate_nothing(Acc &acc) {
    ring.full().wait(ring.parity);
    __syncwarp();
    release(ring.empty());
    ring.advance();
    clear(acc);
  }

  // The tensor cores keep the whole sum, and a stage is released while the next one runs.
  TE_DEVICE void accumulate_fast(Acc &acc, int stages) {
    Barrier previous = {};
    TE_NO_UNROLL
    for (int k_block = 0; k_block < stages; ++k_block, ring.advance()) {
      ring.full().wait(ring.parity);
      start_mma<kParts>(acc, 0, k_block > 0);
      wgmma_wait<1>();
      if (k_block > 0)
        release(previous);
      previous = ring.empty();
    }
    wgmma_wait<0>();
    pin<64 * kParts>(acc);
    release(previous);
  }

  // Each stage's terms are added in full FP32, while the other warpgroup has the tensor cores. The
  // loop closes and waits while products run, where that delays nothing.
  TE_DEVICE void accumulate_split(Acc &acc, const WorkTile &work, int stages) {
    int square = work.group * problem.b_scales.group_stride + work.first_k / ring.kStageK;
    float partial_acc[64];
    auto start_last_part = [&] {
      if constexpr (kParts > 1) {
        promote(acc, partial_acc, 0, square);
        start_mma(partial_acc, 1, false);
      }
    };
    ring.full().wait(ring.parity);
    start_mma(partial_acc, 0, false);
    clear(acc);
    TE_NO_UNROLL
    for (const int last = square + stages - 1; square != last; ++square) {
      start_last_part();
      Pipeline<Gemm> next = ring;
      next.advance();
      next.full().wait(next.parity);
      promote(acc, partial_acc, kLastPart, square);
      ring.advance();
      start_mma(partial_acc, 0, false);
    }
    start_last_part();
    promote(acc, partial_acc, kLastPart, square);
    ring.advance();
  }

  // The same, with a loop that closes after the sums. On a narrow tile without block scales,
  // accumulate_split measured over 20% slower than this.
  TE_DEVICE void accumulate_narrow(Acc &acc, int stages) {
    float partial_acc[64];
    clear(acc);
    ring.full().wait(ring.parity);
    TE_NO_UNROLL
    for (int k_block = 0; k_block < stages; ++k_block, ring.advance()) {
      start_mma(partial_acc, 0, false);
      Pipeline<Gemm> next = ring;
      next.advance();
      if (k_block + 1 < stages)
        next.full().wait(next.parity);
      promote(acc, partial_acc, 0, 0);
    }
  }

  // A stage holds four square blocks' scales, of which `square` picks one.
  TE_DEVICE RowScales load_row_scales(int part, int square) const {
    RowScales scales = {};
    if constexpr (kBlockScaled<Gemm>) {
      TE_UNROLL
      for (int index = 0; index < 2 * 128 / kHalf; ++index) {
        int half = index / 2, row = index % 2;
        float scale = load_shared(ring.a_scales() + 4 * (16 * warp + 8 * row + lane() / 4));
        if constexpr (!kByRows)
          scale *= load_shared(ring.b_scales(128 * part / kHalf + half) + 4 * (square & 3));
        scales.of[half][row] = scale;
      }
    }
    return scales;
  }

  // Waits for a part's terms, and scales and adds them. The stage is released as soon as it can be.
  TE_DEVICE void promote(Acc &acc, float *partial_acc, int part, int square) {
    const RowScales scales = load_row_scales(part, square);
    wgmma_wait<0>();
    pin<64>(partial_acc);
    if (part == kLastPart && !kByRows)
      release(ring.empty());
    TE_UNROLL
    for (int vector = 0; vector < 16; ++vector) {
      float of_columns[2];
      if constexpr (kByRows)
        load_shared(ring.b_scales(0) + 4 * (128 * part + 8 * vector + lane() % 4 * 2), of_columns);
      TE_UNROLL
      for (int index = 0; index < 4; ++index) {
        float partial = partial_acc[4 * vector + index], &sum = acc[64 * part + 4 * vector + index];
        const float of_row = scales.of[8 * vector / kHalf][index / 2];
        // The row's scale comes first, since the column's is still on its way.
        if constexpr (kByRows)
          sum = fmaf(partial * of_row, of_columns[index % 2], sum);
        else if constexpr (kBlockScaled<Gemm>)
          sum = fmaf(partial, of_row, sum);
        else
          sum += partial;
      }
    }
    if (part == kLastPart && kByRows)
      release(ring.empty());
    pin<64>(acc + 64 * part);
  }

  TE_DEVICE void load_bias(const WorkTile &work) {
    TE_UNROLL
    for (int first = 0; first < Gemm::kTileColumns; first += 64) {
      const int column = work.halves[first / kHalf] + first % kHalf + 2 * int(lane());
      bias[first / 64] = {};
      bias[first / 64].insert(0, problem.bias_at(work.group, column));
      bias[first / 64].insert(1, problem.bias_at(work.group, column + 1));
    }
  }

  // In its first two elements, those of this thread's columns in a vector of the tile.
  TE_DEVICE Vector<typename Gemm::Bias> get_bias(int vector) const {
    Vector<typename Gemm::Bias> pair = bias[vector / 8];
    TE_UNROLL
    for (int word = 0; word < 2 / pair.kPerWord; ++word)
      pair.words[word] = __shfl_sync(~0u, pair.words[word], vector % 8 * 4 + lane() % 4);
    return pair;
  }

  TE_DEVICE void hand_over(const Acc &acc, float factor) const {
    TE_UNROLL
    for (int first = 0; first < Gemm::kTileColumns / kVector; first += 2) {
      float values[8];
      TE_UNROLL
      for (int vector = 0; vector < 2; ++vector) {
        Vector<typename Gemm::Bias> added = {};
        if constexpr (Gemm::kHasBias)
          added = get_bias(first + vector);
        TE_UNROLL
        for (int index = 4 * vector; index < 4 * vector + 4; ++index) {
          const float sum = acc[4 * first + index];
          values[index] =
              Gemm::kHasBias ? fmaf(sum, factor, added.widened(index % 2)) : sum * factor;
        }
      }
      store_vectors(first * kVector, values);
    }
  }

  // This thread's share of two vectors of each of the warp's rows.
  TE_DEVICE void store_vectors(int column, const float (&values)[8]) const {
    if constexpr (is_same<Result, float>) {
      const u32 start =
          ring.base + Accumulator<Gemm>::position(16 * warp + lane() / 4, lane() % 4 * 2);
      TE_UNROLL
      for (int pair = 0; pair < 4; ++pair)
        store_shared(start + pair % 2 * 8 * Accumulator<Gemm>::kRowBytes +
                         4 * (column + pair / 2 * kVector),
                     values[2 * pair], values[2 * pair + 1]);
    } else {
      const u32 start =
          ring.base + Accumulator<Gemm>::position(16 * warp + lane() % 16, lane() / 16 * kVector);
      store_matrices(start + 2 * column, Vector<Result>::narrowed(values).words);
    }
  }

  const Problem<Gemm> &problem;
  const int warp;
  Pipeline<Gemm> ring;
  const u32 first_a = describe_rows(ring.a() + warp / 4 * 64 * kStageKBytes) +
                      Gemm::kATransposed * kTransposedBoxes<64>;
  const u32 first_b = describe_rows(ring.b(0)) + Gemm::kBTransposed * kTransposedBoxes<64>;
  // Lane l holds that of the tile's columns 64 * i + 2 * l and the next.
  Vector<typename Gemm::Bias> bias[Gemm::kTileColumns / 64];
};

} // namespace te::hopper
