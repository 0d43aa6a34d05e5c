// The GEMM skeleton for sm_90a. A block stays on its multiprocessor and takes tile after tile, with
// three kinds of warpgroup that work at the same time:
//
//   loader    one thread keeps a ring of stages filled through TMA;
//   math      two warpgroups multiply 64 rows each, and leave the rounded tile in shared memory;
//   epilogue  the block's first threads run the kernel's sections on it, during the next products.

#pragma once

#include "hopper.cuh"
#include "product.cuh"
#include "wgmma.cuh"

#define TE_GEMM_KERNEL(threads, cluster)                                                           \
  extern "C" __global__ void __cluster_dims__(cluster) __launch_bounds__(threads, 1)
#define TE_TENSOR_MAP const __grid_constant__ te::TensorMap

namespace te::hopper {

constexpr int kMathWarps = 8;

template <class Gemm>
constexpr bool kBlockScaled = Gemm::kScaling >= Scaling::rows_by_blocks;

// The epilogue has one or two warpgroups and the loader another, among which the math warps'
// leftover registers are shared. Or both fit in one, and then every thread has enough for products
// that are 256 columns wide, which ptxas refuses with fewer than 154 registers at launch.
template <class Gemm>
struct Roles {
  static constexpr int kTeams = Gemm::kEpilogueThreads / kWarpGroup;
  static constexpr int kLoaderWarp = Gemm::kEpilogueThreads / kWarp;
  static constexpr int kFirstMathWarp = 4 * (kTeams + 1);
  static constexpr int kAtLaunch = 512 / (kTeams + 3) / 8 * 8;
  static constexpr int kLeftover = kAtLaunch * (kTeams + 3) - 2 * Gemm::kMathRegisters;
  static constexpr int kLoaderRegisters = kBlockScaled<Gemm> ? 32 : 24;
  static constexpr int kEpilogueRegisters =
      (kLeftover - kLoaderRegisters) / (kTeams + !kTeams) / 8 * 8;
  static constexpr int kProductColumns = kTeams == 0 && !Gemm::kSplit ? Gemm::kTileColumns : 128;
};

// The block's shared memory, and a role's position in the ring of stages.
template <class Gemm>
class Pipeline {
public:
  static constexpr int kHalf = Gemm::kTileColumns / 2;
  static constexpr int kABytes = kTileRows * kStageDepthBytes,
                       kHalfBytes = kHalf * kStageDepthBytes;
  static constexpr int kStageBytes = kABytes + 2 * kHalfBytes;
  static constexpr int kStageDepth = kStageDepthBytes / int(sizeof(typename Gemm::A));
  // The shortest copy brings the 128 x 128 scales of four stages.
  static constexpr int kHalfScaleBytes = Gemm::kScaling == Scaling::rows_by_rows ? 4 * kHalf : 16;
  static constexpr int kScaleBytes = kBlockScaled<Gemm> ? 4 * kTileRows + 2 * kHalfScaleBytes : 0;

  static constexpr int kScales = Product<Gemm>::kOffset + Product<Gemm>::kBytes;
  static constexpr int kBarriers = kScales + Gemm::kStages * kScaleBytes;
  // The swizzle repeats every 1024 bytes.
  static constexpr int kRing = (kBarriers + 16 * (Gemm::kStages + 1) + 1023) / 1024 * 1024;
  static_assert(kRing + Gemm::kStages * kStageBytes <= Gemm::kSharedBytes,
                "the compiler granted too little shared memory");

  TE_DEVICE u32 a() const { return base + kRing + stage * kStageBytes; }
  TE_DEVICE u32 b(int half) const { return a() + kABytes + half * kHalfBytes; }
  TE_DEVICE u32 a_scales() const { return base + kScales + stage * kScaleBytes; }
  TE_DEVICE u32 b_scales(int half) const {
    return a_scales() + 4 * kTileRows + half * kHalfScaleBytes;
  }

  // A stage has been filled; the math warps of the whole cluster have finished with it.
  TE_DEVICE Barrier full() const { return {base + kBarriers + 16 * (stage + 1)}; }
  TE_DEVICE Barrier empty() const { return {full().address + 8}; }
  // The same for the finished tile, between math and epilogue.
  TE_DEVICE Barrier tile_full() const { return {base + kBarriers}; }
  TE_DEVICE Barrier tile_empty() const { return {base + kBarriers + 8}; }

  TE_DEVICE void advance() {
    if (++stage == Gemm::kStages) {
      stage = 0;
      parity ^= 1;
    }
  }

  TE_DEVICE void initialize() {
    tile_full().initialize(kMathWarps * kWarp);
    tile_empty().initialize(Gemm::kEpilogueThreads);
    for (; parity == 0; advance()) {
      full().initialize(1);
      empty().initialize(kMathWarps * Gemm::kCluster);
    }
  }

  static TE_DEVICE int count_stages(int depth) { return (depth + kStageDepth - 1) / kStageDepth; }

  const u32 base = shared_address(shared_memory());
  u32 stage = 0, parity = 0;
};

// Starts the copies of a stage's block scales, and returns their bytes. Scales outside the
// matrices are not copied; what is computed from them is never read.
template <class Gemm>
TE_DEVICE u32 load_scales(const Pipeline<Gemm> &ring, const Problem<Gemm> &problem,
                          const Place &place, int block) {
  u32 total = 0;
  auto copy = [&](u32 target, const float *source, int wanted, int left) {
    if (left <= 0)
      return;
    u32 bytes = 4 * (left < wanted ? (left + 3) & ~3 : wanted);
    copy_bytes(target, source, bytes, ring.full());
    total += bytes;
  };
  const Scales &a = problem.a_scales, &b = problem.b_scales;
  copy(ring.a_scales(), a.data + (block * a.pitch + place.row), kTileRows,
       problem.rows - place.row);
  TE_UNROLL
  for (int half = 0; half < 2; ++half) {
    int row = place.halves[half];
    int first = Gemm::kScaling == Scaling::rows_by_rows ? block * b.pitch + row
                                                        : row / 128 * b.pitch + (block & ~3);
    copy(ring.b_scales(half), b.data + first, ring.kHalfScaleBytes / 4, problem.columns - row);
  }
  return total;
}

template <class Gemm>
TE_DEVICE void run_loader(const TensorMap &a, const TensorMap &b, const Problem<Gemm> &problem) {
  Pipeline<Gemm> ring;
  for_each_tile<Gemm>(problem.rows, [&](const Place &place) {
    TE_NO_UNROLL
    for (int block = 0; block < ring.count_stages(problem.depth); ++block, ring.advance()) {
      const int column = block * kStageDepthBytes;
      ring.empty().wait(ring.parity ^ 1);
      copy_box(ring.a(), a, place.row, column, ring.full());
      if constexpr (Gemm::kCluster == 2) {
        int half = int(block_index() % 2);
        copy_box_to_both(ring.b(half), b, half ? place.halves[1] : place.halves[0], column,
                         ring.full());
      } else {
        copy_box(ring.b(0), b, place.halves[0], column, ring.full());
        copy_box(ring.b(1), b, place.halves[1], column, ring.full());
      }
      u32 bytes = ring.kStageBytes;
      if constexpr (kBlockScaled<Gemm>)
        bytes += load_scales(ring, problem, place, block);
      ring.full().arrive_expecting(bytes);
    }
  });
  // The other block of the cluster must not arrive at barriers that are gone.
  TE_NO_UNROLL
  for (int stage = 0; stage < Gemm::kStages; ++stage, ring.advance())
    ring.empty().wait(ring.parity ^ 1);
}

// The work of one math warp: 16 rows of each tile.
template <class Gemm>
class Multiplier {
public:
  TE_DEVICE Multiplier(const Problem<Gemm> &problem, int warp) : problem(problem), warp(warp) {}

  TE_DEVICE void run() {
    float factor = 1;
    if constexpr (Gemm::kScaling == Scaling::tensor)
      factor = shuffle(*problem.a_scales.data * *problem.b_scales.data, 0);
    u32 parity = 1;
    if (kTakesTurns && warp / 4 == 1)
      arrive_at<kMathWarps * kWarp>(kFirstTurn);
    for_each_tile<Gemm>(problem.rows, [&](const Place &place) {
      Sums sums;
      if (Gemm::kSplit || problem.depth == 0) {
        TE_UNROLL
        for (float &sum : sums)
          sum = 0;
      }
      Bias bias = {};
      if constexpr (Gemm::kHasBias)
        load_bias(bias, place);
      if constexpr (Gemm::kSplit)
        accumulate_split(sums);
      else
        accumulate_fast(sums);
      ring.tile_empty().wait(parity);
      parity ^= 1;
      hand_over(sums, factor, bias);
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
    for (int byte = 0; byte < kStageDepthBytes; byte += 32) {
      TE_UNROLL
      for (int first = 0; first < 2 * Count; first += kWidth)
        multiply<typename Gemm::A, typename Gemm::B, kWidth>(
            sums + first / 2, a + byte / 16, b + (first * kStageDepthBytes + byte) / 16,
            adds || byte > 0);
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
  TE_DEVICE void accumulate_fast(Sums &sums) {
    const int stages = ring.count_stages(problem.depth);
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
  TE_DEVICE void accumulate_split(Sums &sums) {
    const int stages = ring.count_stages(problem.depth);
    if (stages > 0)
      ring.full().wait(ring.parity);
    TE_NO_UNROLL
    for (int block = 0; block < stages; ++block, ring.advance()) {
      TE_UNROLL
      for (int column = 0; column < Gemm::kTileColumns; column += 128) {
        start_products(terms, column, false);
        // Here the wait is hidden behind the products.
        if (column + 128 == Gemm::kTileColumns && block + 1 < stages) {
          Pipeline<Gemm> next = ring;
          next.advance();
          next.full().wait(next.parity);
        }
        add_terms(sums, column, block);
        pin(sums);
      }
    }
  }

  // Waits for `terms`, and scales and adds them. The stage is released as soon as it can be.
  TE_DEVICE void add_terms(Sums &sums, int column, int block) {
    constexpr bool kByRows = Gemm::kScaling == Scaling::rows_by_rows;
    constexpr int kHalves = 128 / kHalf;
    float scales[kHalves][2];
    if constexpr (kBlockScaled<Gemm>) {
      TE_UNROLL
      for (int index = 0; index < 2 * kHalves; ++index) {
        int half = index / 2, row = index % 2;
        float scale = load_shared(ring.a_scales() + 4 * (16 * warp + 8 * row + lane() / 4));
        if constexpr (!kByRows)
          scale *= load_shared(ring.b_scales(column / kHalf + half) + 4 * (block % 4));
        scales[half][row] = scale;
      }
    }
    const bool is_last = column + 128 == Gemm::kTileColumns;
    wait_for_products<0>();
    pin(terms);
    if (is_last && !kByRows)
      release(ring.empty());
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
          sum = fmaf(term, scales[8 * vector / kHalf][index / 2], sum);
        else
          sum += term;
      }
    }
    if (is_last && kByRows)
      release(ring.empty());
  }

  TE_DEVICE void load_bias(Bias &bias, const Place &place) const {
    TE_UNROLL
    for (int first = 0; first < Gemm::kTileColumns; first += 64) {
      int column = place.halves[first / kHalf] + first % kHalf + 2 * int(lane());
      auto at = [&](int index) { return index < problem.columns ? problem.bias[index].bits : 0; };
      bias[first / 64] = join_halves(at(column), at(column + 1));
    }
  }

  TE_DEVICE void hand_over(const Sums &sums, float factor, const Bias &bias) const {
    const u32 row = 16 * warp + lane() % 16;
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
      // The swizzle stays within eight vectors, so that four addresses serve the whole row.
      store_matrices(ring.base + Product<Gemm>::position(row, first % 8 + lane() / 16) +
                         first / 8 * 128,
                     pairs);
    }
  }

  const Problem<Gemm> &problem;
  const int warp;
  Pipeline<Gemm> ring;
  const u32 first_a = describe_rows(ring.a() + warp / 4 * 64 * kStageDepthBytes);
  const u32 first_b = describe_rows(ring.b(0));
  float terms[64];
};

} // namespace te::hopper

namespace te {

// The epilogue's threads call `prologue` once, and then `epilogue` with each Product.
template <class Gemm, class Prologue, class Epilogue>
TE_DEVICE void gemm(const TensorMap &a, const TensorMap &b, const Problem<Gemm> &problem,
                    Prologue prologue, Epilogue epilogue) {
  using namespace hopper;
  using Roles = hopper::Roles<Gemm>;
  if (thread_index() == 0)
    Pipeline<Gemm>().initialize();
  sync_cluster();
  if (!await_previous_kernel())
    return;

  const int warp = warp_index();
  if (warp >= Roles::kFirstMathWarp) {
    set_registers<Roles::kAtLaunch, Gemm::kMathRegisters>();
    Multiplier<Gemm>(problem, warp - Roles::kFirstMathWarp).run();
    return;
  }
  // All warps of a warpgroup must change their registers at the same instruction.
  if constexpr (Roles::kTeams == 0)
    set_registers<Roles::kAtLaunch, Roles::kLeftover>();
  if (warp >= Roles::kLoaderWarp) {
    if constexpr (Roles::kTeams > 0)
      set_registers<Roles::kAtLaunch, Roles::kLoaderRegisters>();
    if (warp == Roles::kLoaderWarp && elect_one_lane())
      run_loader(a, b, problem);
  } else {
    if constexpr (Roles::kTeams > 0)
      set_registers<Roles::kAtLaunch, Roles::kEpilogueRegisters>();
    prologue();
    const Pipeline<Gemm> ring;
    u32 parity = 0;
    for_each_tile<Gemm>(problem.rows, [&](const Place &place) {
      ring.tile_full().wait(parity);
      parity ^= 1;
      epilogue(Product<Gemm>{place});
      ring.tile_empty().arrive();
    });
  }
}

} // namespace te
