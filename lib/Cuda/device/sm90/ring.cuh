// A ring of stages in shared memory, which some warps fill and others read.

#pragma once

#include "core/warp.cuh"
#include "sm90/hopper.cuh"

namespace te::hopper {

// The stages start at byte `First`, and their barriers at byte `Barriers`. Every role counts the
// uses of the ring for itself, and names a stage by that count.
template <int Stages, u32 First, u32 StageBytes, u32 Barriers>
struct Ring {
  static constexpr u32 kStageBytes = StageBytes;
  static constexpr u32 kEnd = First + Stages * StageBytes, kBarriersEnd = Barriers + 16 * Stages;

  // So many arrivals fill a stage, and so many empty it.
  static TE_DEVICE void initialize(u32 writers, u32 readers) {
    for (int use = 0; use < Stages; ++use) {
      full(use).initialize(writers);
      empty(use).initialize(readers);
    }
  }

  static TE_DEVICE u32 stage(u32 use) { return use % Stages; }
  static TE_DEVICE u32 address(u32 use) { return base() + First + stage(use) * StageBytes; }
  static TE_DEVICE Barrier full(u32 use) { return {base() + Barriers + 16 * stage(use)}; }
  static TE_DEVICE Barrier empty(u32 use) { return {full(use).address + 8}; }

  static TE_DEVICE void await_full(u32 use) { full(use).wait(use / Stages % 2); }
  static TE_DEVICE void await_empty(u32 use) { empty(use).wait(use / Stages % 2 ^ 1); }

  // Each thread arrives once it has written its share, which copies or products will read.
  static TE_DEVICE void publish(u32 use) {
    publish_to_copies();
    full(use).arrive();
  }

  // Each thread arrives once it has finished reading.
  static TE_DEVICE void release(u32 use) { empty(use).arrive(); }

  // One arrival for a warp whose products have finished reading. A stage that its lanes read
  // themselves needs `release`, since racecheck lets no lane arrive for another.
  static TE_DEVICE void release_for_warp(u32 use) {
    if (lane_index() == 0)
      empty(use).arrive();
  }

private:
  static TE_DEVICE u32 base() { return shared_address(shared_memory()); }
};

} // namespace te::hopper
