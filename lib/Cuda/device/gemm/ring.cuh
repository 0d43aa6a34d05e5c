// How the warps of a generated GEMM share registers and shared memory.

#pragma once

#include "gemm/tile_queue.cuh"

namespace te::hopper {

constexpr int kMathWarps = 8;

template <class Gemm>
constexpr bool kBlockScaled = Gemm::kScaling >= Scaling::rows_by_blocks;

// The epilogue has one or two warpgroups and the producer another, among which the math warps'
// leftover registers are shared. Or both fit in one, and then every thread has enough for products
// that are 256 columns wide, which ptxas refuses with fewer than 154 registers at launch.
template <class Gemm>
struct Roles {
  static constexpr int kTeams = Gemm::kEpilogueThreads / kWarpGroup;
  static constexpr int kProducerWarp = Gemm::kEpilogueThreads / kWarp;
  static constexpr int kFirstMathWarp = 4 * (kTeams + 1);
  static constexpr int kAtLaunch = 512 / (kTeams + 3) / 8 * 8;
  static constexpr int kLeftover = kAtLaunch * (kTeams + 3) - 2 * Gemm::kMathRegisters;
  static constexpr int kProducerRegisters =
      24 + 8 * kBlockScaled<Gemm> + 8 * (Gemm::kGrouping != Grouping::none);
  static constexpr int kEpilogueRegisters =
      (kLeftover - kProducerRegisters) / (kTeams + !kTeams) / 8 * 8;
  static constexpr int kMmaColumns = kTeams == 0 && !Gemm::kSplit ? Gemm::kTileColumns : 128;
};

// The CTA's shared memory, and a role's position in the ring of stages.
template <class Gemm>
class Pipeline {
public:
  static constexpr int kHalf = Gemm::kTileColumns / 2;
  static constexpr int kABytes = kGemmTileRows * kStageKBytes, kHalfBytes = kHalf * kStageKBytes;
  static constexpr int kStageBytes = kABytes + 2 * kHalfBytes;
  static constexpr int kStageK = kStageKBytes / int(sizeof(typename Gemm::A));
  // The shortest copy brings the 128 x 128 scales of four stages.
  static constexpr int kHalfScaleBytes = Gemm::kScaling == Scaling::rows_by_rows ? 4 * kHalf : 16;
  static constexpr int kScaleBytes =
      kBlockScaled<Gemm> ? 4 * kGemmTileRows + 2 * kHalfScaleBytes : 0;

  static constexpr int kScales = TileQueue<Gemm>::kEnd;
  static constexpr int kBarriers = kScales + Gemm::kStages * kScaleBytes;
  // The swizzle repeats every 1024 bytes.
  static constexpr int kRing = (kBarriers + 16 * (Gemm::kStages + 1) + 1023) / 1024 * 1024;
  static_assert(kRing + Gemm::kStages * kStageBytes <= Gemm::kSharedBytes,
                "the compiler granted too little shared memory");

  TE_DEVICE u32 a() const { return base + kRing + stage * kStageBytes; }
  TE_DEVICE u32 b(int half) const { return a() + kABytes + half * kHalfBytes; }
  TE_DEVICE u32 a_scales() const { return base + kScales + stage * kScaleBytes; }
  TE_DEVICE u32 b_scales(int half) const {
    return a_scales() + 4 * kGemmTileRows + half * kHalfScaleBytes;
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

  static TE_DEVICE int count_stages(int k) { return (k + kStageK - 1) / kStageK; }

  const u32 base = shared_address(shared_memory());
  u32 stage = 0, parity = 0;
};

} // namespace te::hopper
