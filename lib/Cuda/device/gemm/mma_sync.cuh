// The GEMM skeleton for targets without wgmma. A CTA takes a tile of 128 by 128, and all its
// threads load, multiply and run the epilogue, one after the other. The finished tile takes the
// place of the ring of stages. So two CTAs fit on a multiprocessor, and one multiplies while the
// other runs its epilogue.

#pragma once

#include "gemm/mma_sync_operand.cuh"

namespace te::mma_sync {

// Where the tensor cores take no codes from a warp, they get FP16. Each pair of a word's codes goes
// to a product of its own, which only changes the order of the terms.
template <class T>
TE_DEVICE u32 widen_fp8_pair(u32 codes, int pair) {
#if TE_HAS_FP8_CONVERSION
  if constexpr (is_same<T, e4m3>)
    return unpack_e4m3(u16(codes >> 16 * pair));
#else
  static_assert(is_same<T, e5m2>);
#endif
  return permute_bytes(codes, 0, pair ? 0x3424 : 0x1404);
}

// The bits of a code are those of an FP16 that is 2^14 times smaller, whose product with the
// scale of its `block` is exact.
template <class Scale = e4m3>
TE_DEVICE u32 widen_fp4_pair(u32 codes, int pair, u32 scales, int block) {
  const u32 bits = codes << (12 - 4 * pair);
  return multiply_f16_pairs((bits >> 3 & 0x0E000E00u) | (bits & 0x80008000u),
                            widen_fp8_pair<Scale>(permute_bytes(scales, 0, block * 0x11), 0));
}

// One tile of the product. A warp has 64 of its rows, and 64 or 32 of its columns.
template <class Gemm>
class Mainloop {
  using A = Operand<Gemm, false, typename Gemm::A, Gemm::kATransposed>;
  using B = Operand<Gemm, true, typename Gemm::B, Gemm::kBTransposed>;
  using Result = typename Gemm::Result;

public:
  TE_DEVICE Mainloop(const Problem<Gemm> &problem, const WorkTile &work)
      : problem(problem), work(work) {}

  TE_DEVICE void multiply(const Source &a_source, const Source &b_source) {
    const int a_row =
        Gemm::kAUngrouped ? problem.groups().tile(work.row / kGemmTileRows).first_row : work.a_row;
    const Lines rows = {{a_row, a_row + kLines / 2}, a_row + work.height};
    const Lines columns = {{work.halves[0], work.halves[1]}, problem.columns};
    const A a(a_source, rows, work, first_row());
    const B b(b_source, columns, work, first_column());
    BlockScales<Gemm> scales(a_source, b_source, rows, columns, problem, work);
    const int blocks = (work.k + A::kStageK - 1) / A::kStageK;
    // Blocks past the end are copied too, as zeros. That keeps a branch out of the loop, and the
    // number of batches tells which have landed.
    auto request = [&](int k_block, int stage) {
      a.request(shared_memory() + stage * kStageBytes, k_block);
      b.request(shared_memory() + stage * kStageBytes + kOperandBytes, k_block);
      close_batch();
    };

    TE_UNROLL
    for (int k_block = 0; k_block < Gemm::kStages - 1; ++k_block)
      request(k_block, k_block);
    if constexpr (kHasBlockScales) {
      scales.request(0);
      scales.publish(0);
    }
    TE_NO_UNROLL
    for (int k_block = 0, stage = 0, spent = Gemm::kStages - 1; k_block < blocks; ++k_block) {
      await_batches<Gemm::kStages - 2>();
      sync_cta();
      if constexpr (kHasBlockScales)
        scales.request(k_block + 1);
      add_stage(a, b, shared_memory() + stage * kStageBytes, k_block,
                [&] { request(k_block + Gemm::kStages - 1, spent); });
      if constexpr (kHasBlockScales)
        scales.publish(k_block + 1);
      spent = stage;
      stage = stage + 1 < Gemm::kStages ? stage + 1 : 0;
    }
    await_batches<0>();
    sync_cta();
  }

  // Applies the factor and the bias, and leaves the rounded tile in shared memory.
  TE_DEVICE void hand_over() const {
    // Without terms, a scale may be anything.
    const float factor = work.k > 0 ? get_factor() : 1.0f;
    const Lines columns = {{work.halves[0], work.halves[1]}};
    TE_UNROLL
    for (int pair = 0; pair < 2 * kAcross; ++pair) {
      const int across = pair / 2, own = pair % 2;
      const int column = first_column() + 16 * across +
                         (B::kInterleaved ? 4 * place() + 2 * own : 8 * own + 2 * place());
      float bias[2];
      TE_UNROLL
      for (int next = 0; next < 2; ++next)
        bias[next] = widen(problem.bias_at(work.group, columns.at(column) + next));
      TE_UNROLL
      for (int line = 0; line < 2 * kDown; ++line) {
        const int down = line / 2, half = line % 2;
        float values[2];
        TE_UNROLL
        for (int next = 0; next < 2; ++next) {
          float sum = B::kInterleaved ? sums[down][across][next][2 * half + own]
                                      : sums[down][across][own][2 * half + next];
          if constexpr (kWidensCodes && kBits == 4)
            sum *= 0x1p28f;
          values[next] = Gemm::kHasBias ? fmaf(sum, factor, bias[next]) : sum * factor;
        }
        store_pair(row_of(down, half), column, values);
      }
    }
  }

private:
  static constexpr int kStageBytes = 2 * kOperandBytes;
  static constexpr int kWarpsAcross = Gemm::kEpilogueThreads / kWarp / 2;
  // A warp's rows and columns, in units of 16.
  static constexpr int kDown = 4, kAcross = kLines / kWarpsAcross / 16;
  static constexpr bool kHasBlockScales = BlockScales<Gemm>::kBytes > 0;
  static constexpr bool kScalesInMma = Gemm::kScaling >= Scaling::mxfp8 && TE_HAS_SCALED_MMA;
  static constexpr int kBits = kBitsOf<typename Gemm::A>;
  static constexpr bool kWidensCodes = kBits == 4 ? !kScalesInMma : kBits == 8 && !TE_HAS_FP8_MMA;
  // Whether partial sums are added in FP32. The tensor cores keep those of FP16 well enough.
  static constexpr bool kPromotes =
      kBits == 8 && !kScalesInMma && (kHasBlockScales || (Gemm::kSplit && !kWidensCodes));
  // The steps of one partial sum, and the products that a step takes.
  static constexpr int kTogether = kPromotes && Gemm::kScaling != Scaling::mxfp8 ? kSteps : 1;
  static constexpr int kParts = kWidensCodes ? 16 / kBits : 1;
  // 16 lines of an operand, for each of those products.
  using Fragment = u32[kTogether * kParts][4];
  static_assert(Gemm::kTileColumns == kLines && Gemm::kCluster == 1);
  static_assert(Gemm::kStages * kStageBytes + BlockScales<Gemm>::kBytes <= Gemm::kSharedBytes &&
                    Accumulator<Gemm>::kOffset + Accumulator<Gemm>::kBytes <= Gemm::kSharedBytes,
                "the compiler granted too little shared memory");

  static TE_DEVICE int warp() { return int(u32(thread_index()) / kWarp); }
  static TE_DEVICE int first_row() { return warp() / kWarpsAcross * 16 * kDown; }
  static TE_DEVICE int first_column() { return warp() % kWarpsAcross * 16 * kAcross; }
  // As mma.cuh numbers the lanes.
  static TE_DEVICE int group() { return lane_index() / 4; }
  static TE_DEVICE int place() { return lane_index() % 4; }
  static TE_DEVICE int row_of(int down, int half) {
    return first_row() + 16 * down + A::line_of(half, group());
  }
  static TE_DEVICE int column_of(int across, int half, int index) {
    return first_column() + 16 * across + B::line_of(half, index);
  }

  TE_DEVICE float get_factor() const {
    if constexpr (Gemm::kScaling == Scaling::nvfp4)
      return global_scale(problem.a_scales.data[work.group], problem.b_scales.data[work.group]);
    else
      return problem.factor(work.group);
  }

  static TE_DEVICE void store_pair(int row, int column, const float (&values)[2]) {
    struct alignas(8) Floats {
      float first, second;
    };
    u8 *target = shared_memory() + Accumulator<Gemm>::position(row, column);
    if constexpr (is_same<Result, float>)
      *reinterpret_cast<Floats *>(target) = {values[0], values[1]};
    else
      *reinterpret_cast<u32 *>(target) = pack_pair<Result>(values[0], values[1]);
  }

  // Calls `meanwhile` once the tensor cores have work.
  template <class Meanwhile>
  TE_DEVICE void add_stage(const A &a, const B &b, const u8 *stage, int k_block,
                           Meanwhile meanwhile) {
    // ptxas would start the partial sums of both steps at once, and run out of registers.
    constexpr int kUnrolled = kPromotes ? 1 : kSteps;
    TE_UNROLL_BY(kUnrolled)
    for (int first = 0; first < kSteps; first += kTogether) {
      const u32 *scales = BlockScales<Gemm>::words(k_block, first);
      Fragment right[kAcross];
      TE_UNROLL
      for (int across = 0; across < kAcross; ++across)
        load<typename Gemm::B>(
            right[across], b, stage + kOperandBytes, across, first,
            [&](int half) { return scales[kLines + column_of(across, half, group())]; });
      TE_UNROLL
      for (int down = 0; down < kDown; ++down) {
        Fragment left;
        load<typename Gemm::A>(left, a, stage, down, first,
                               [&](int half) { return scales[row_of(down, half)]; });
        TE_UNROLL
        for (int index = 0; index < 2 * kAcross; ++index)
          add_product(left, right[index / 2], down, index / 2, index % 2, scales);
        if (first == 0 && down == 1)
          meanwhile();
      }
    }
  }

  template <class T, class Side, class ScalesOf>
  static TE_DEVICE void load(Fragment &fragment, const Side &side, const u8 *stage, int index,
                             int first_step, ScalesOf scales_of) {
    TE_UNROLL
    for (int step = 0; step < kTogether; ++step) {
      u32 words[4];
      side.load(words, stage, index, first_step + step);
      TE_UNROLL
      for (int word = 0; word < 4; ++word) {
        const int half = word % 2, k_half = word / 2, own = Side::word_of(half, k_half);
        TE_UNROLL
        for (int part = 0; part < kParts; ++part) {
          u32 &target = fragment[step * kParts + part][own];
          if constexpr (!kWidensCodes)
            target = words[own];
          else if constexpr (is_same<T, e2m1>)
            target = widen_fp4_pair(words[own], part, scales_of(half), 2 * k_half + place() / 2);
          else
            target = widen_fp8_pair<T>(words[own], part);
        }
      }
    }
  }

  TE_DEVICE void add_product(const Fragment &left, const Fragment &right, int down, int across,
                             int half, const u32 *scales) {
    using Left = typename Gemm::A;
    using Right = typename Gemm::B;
    float (&own)[4] = sums[down][across][half];
    float partial[4] = {};
    TE_UNROLL
    for (int part = 0; part < kTogether * kParts; ++part) {
      const u32 *a = left[part], *b = right[part] + 2 * half;
      if constexpr (kScalesInMma)
        scaled_mma<Left, Right>(own, a, b, scales[row_of(down, place() % 2)],
                                scales[kLines + column_of(across, half, group())]);
      else if constexpr (kWidensCodes)
        mma<f16, f16>(kPromotes ? partial : own, a, b);
      else
        mma<Left, Right>(kPromotes ? partial : own, a, b);
    }
    if constexpr (kPromotes) {
      TE_UNROLL
      for (int sum = 0; sum < 4; ++sum)
        own[sum] = promote(own[sum], partial[sum], scales, row_of(down, sum / 2),
                           column_of(across, half, 2 * place() + sum % 2));
    }
  }

  static TE_DEVICE float promote(float sum, float partial, const u32 *scales, int row, int column) {
    if constexpr (!kHasBlockScales)
      return sum + partial;
    // All columns of a warp lie in one square block.
    if constexpr (Gemm::kScaling == Scaling::rows_by_blocks)
      column = first_column();
    return fmaf(partial, from_bits(scales[row]) * from_bits(scales[kLines + column]), sum);
  }

  const Problem<Gemm> &problem;
  const WorkTile &work;
  float sums[kDown][kAcross][2][4] = {};
};

// All threads ask whether the launch `has_work`. If so, they call `prologue`, and then
// `epilogue` with the Accumulator of this CTA's tile, if it has one.
template <class Gemm, class HasWork, class Prologue, class Epilogue>
TE_DEVICE void gemm(const Source &a, const Source &b, const Problem<Gemm> &problem,
                    HasWork has_work, Prologue prologue, Epilogue epilogue) {
  if (!await_previous_kernel() || !has_work())
    return;
  prologue();
  // A loop over tiles would keep the epilogue's constants in registers throughout.
  const TileOrder<Gemm> order(problem);
  if (cta_index() >= order.count())
    return;
  const WorkTile work = order.locate(cta_index());
  Mainloop<Gemm> mainloop(problem, work);
  mainloop.multiply(a, b);
  mainloop.hand_over();
  sync_cta();
  epilogue(Accumulator<Gemm>{work});
}

} // namespace te::mma_sync
