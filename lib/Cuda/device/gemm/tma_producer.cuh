// The thread of a generated GEMM that keeps the ring of stages filled. Its copies carry no eviction
// hints for the L2 cache, since those gained nothing on an H200.

#pragma once

#include "gemm/ring.cuh"
#include "sm90/wgmma.cuh"

namespace te::hopper {

// Starts the copies of a stage's block scales, and returns their bytes. Scales outside the
// matrices are not copied; what is computed from them is never read.
template <class Gemm>
TE_DEVICE u32 load_scales(const Pipeline<Gemm> &ring, const Problem<Gemm> &problem,
                          const WorkTile &work, int k_block) {
  u32 total = 0;
  auto copy = [&](u32 target, const float *source, int wanted, int left) {
    if (left <= 0)
      return;
    u32 bytes = 4 * (left < wanted ? (left + 3) & ~3 : wanted);
    copy_bytes(target, source, bytes, ring.full());
    total += bytes;
  };
  const Scales &a = problem.a_scales, &b = problem.b_scales;
  k_block += work.first_k / ring.kStageK;
  copy(ring.a_scales(), a.data + (k_block * a.pitch + work.a_row), kGemmTileRows, work.height);
  TE_UNROLL
  for (int half = 0; half < 2; ++half) {
    int row = work.halves[half], first = work.group * b.group_stride;
    first += Gemm::kScaling == Scaling::rows_by_rows ? k_block * b.pitch + row
                                                     : row / 128 * b.pitch + k_block;
    copy(ring.b_scales(half), b.data + (first & ~3), ring.kHalfScaleBytes / 4,
         problem.columns - row);
  }
  return total;
}

// Calls `copy` with each box of `Rows` rows of an operand, from `row` on, and its place among them.
template <class Gemm, bool Transposed, int Rows, class Copy>
TE_DEVICE void for_each_box(const WorkTile &work, int k_block, int row, int layer, Copy copy) {
  constexpr int kStageK = Pipeline<Gemm>::kStageK, kBytes = sizeof(typename Gemm::A);
  const int k = work.first_k + k_block * kStageK;
  if constexpr (!Transposed) {
    copy(0, BoxCoordinates{k * kBytes, row, layer});
  } else {
    // Each layer of a sliding map starts a row further down. The terms of a group's last stage go
    // to the end of the box, whose start then lies outside the layer and is filled with zeros.
    constexpr bool kSlides = Gemm::kGrouping == Grouping::k;
    const int missing = (k_block + 1) * kStageK - work.k;
    TE_UNROLL
    for (int box = 0; box < Rows / kStageK; ++box) {
      const int byte = (row + box * kStageK) * kBytes;
      copy(box * kStageK * kRowBytes, kSlides ? BoxCoordinates{byte, missing > 0 ? -missing : 0, k}
                                              : BoxCoordinates{byte, k, layer});
    }
  }
}

template <class Gemm>
TE_DEVICE void load_operands(const Pipeline<Gemm> &ring, const TensorMap &a, const TensorMap &b,
                             const WorkTile &work, int k_block) {
  for_each_box<Gemm, Gemm::kATransposed, kGemmTileRows>(
      work, k_block, work.a_row, 0,
      [&](u32 offset, BoxCoordinates at) { copy_box(ring.a() + offset, a, at, ring.full()); });
  auto load_half = [&](int half, bool for_both) {
    for_each_box<Gemm, Gemm::kBTransposed, Pipeline<Gemm>::kHalf>(
        work, k_block, half ? work.halves[1] : work.halves[0],
        Gemm::kGrouping == Grouping::rows ? work.group : 0, [&](u32 offset, BoxCoordinates at) {
          if (for_both)
            copy_box_to_both(ring.b(half) + offset, b, at, ring.full());
          else
            copy_box(ring.b(half) + offset, b, at, ring.full());
        });
  };
  if (Gemm::kCluster == 2 && work.shares_b) {
    load_half(int(cta_index() % 2), true);
  } else {
    load_half(0, false);
    load_half(1, false);
  }
}

template <class Gemm>
TE_DEVICE void run_tma_producer(const TensorMap &a, const TensorMap &b,
                                const Problem<Gemm> &problem) {
  Pipeline<Gemm> ring;
  TileQueue<Gemm>::template for_each_tile</*IsProducer=*/true>(problem, [&](const WorkTile &work) {
    if (work.k == 0) {
      ring.empty().wait(ring.parity ^ 1);
      ring.full().arrive();
      ring.advance();
    }
    TE_NO_UNROLL
    for (int k_block = 0; k_block < ring.count_stages(work.k); ++k_block, ring.advance()) {
      ring.empty().wait(ring.parity ^ 1);
      load_operands(ring, a, b, work, k_block);
      u32 bytes = ring.kStageBytes;
      if constexpr (kBlockScaled<Gemm>)
        bytes += load_scales(ring, problem, work, k_block);
      ring.full().arrive_expecting(bytes);
    }
  });
  // The other CTA of the cluster must not arrive at barriers that are gone.
  TE_NO_UNROLL
  for (int stage = 0; stage < Gemm::kStages; ++stage, ring.advance())
    ring.empty().wait(ring.parity ^ 1);
}

} // namespace te::hopper
