// The GEMM skeleton for sm_90a. A CTA stays on its multiprocessor and takes tile after tile, with
// three kinds of warpgroup that work at the same time:
//
//   producer  one thread keeps a ring of stages filled through TMA;
//   math      two warpgroups multiply 64 rows each, and leave the rounded tile in shared memory;
//   epilogue  the CTA's first threads run the tile programs on it, during the next products.

#pragma once

#include "gemm/mma_consumer.cuh"
#include "gemm/tma_producer.cuh"

#define TE_GEMM_KERNEL(threads, cluster)                                                           \
  extern "C" __global__ void __cluster_dims__(cluster) __launch_bounds__(threads, 1)

namespace te {

// The epilogue's warps take runs of rows in turn. Rolled up, the loop would spend some 70 cycles on
// each row, which is more than a short sum leaves.
template <bool Adds, class T>
TE_DEVICE void send_rows(T *target, i64 target_pitch, u32 source, u32 source_pitch, int rows,
                         u32 bytes) {
  using namespace hopper;
  constexpr int kRun = 16;
  const int warp = warp_index();
  if (elect_one_lane()) {
    publish_to_copies();
    TE_NO_UNROLL
    for (int first = warp * kRun; first < rows; first += TE_EPILOGUE_THREADS / kWarp * kRun) {
      auto copy = [&](int row) {
        T *to = target + first * target_pitch + row * target_pitch;
        const u32 from = shared_address(shared_memory()) + source + (first + row) * source_pitch;
        if constexpr (Adds)
          add_out(to, from, bytes);
        else
          copy_out(to, from, bytes);
      };
      if (first + kRun <= rows) {
        TE_UNROLL
        for (int row = 0; row < kRun; ++row)
          copy(row);
      } else {
        TE_NO_UNROLL
        for (int row = 0; first + row < rows; ++row)
          copy(row);
      }
    }
  }
  __syncwarp();
}

template <class Gemm>
TE_DEVICE void await_tile(u32 turn) {
  hopper::Pipeline<Gemm>().tile_full().wait(turn % 2);
}

template <class Gemm>
TE_DEVICE void release_tile() {
  hopper::await_copies_out();
  hopper::Pipeline<Gemm>().tile_empty().arrive();
}

// All threads ask whether the launch `has_work`. If so, the epilogue's threads call `prologue`
// once, and then `epilogue` with each Accumulator.
template <class Gemm, class HasWork, class Prologue, class Epilogue>
TE_DEVICE void gemm(const TensorMap &a, const TensorMap &b, const Problem<Gemm> &problem,
                    HasWork has_work, Prologue prologue, Epilogue epilogue) {
  using namespace hopper;
  using Roles = hopper::Roles<Gemm>;
  if (thread_index() == 0) {
    prefetch(a);
    prefetch(b);
    Pipeline<Gemm>().initialize();
    TileQueue<Gemm>::initialize();
  }
  sync_cluster();
  if (!await_previous_kernel() || !has_work())
    return;

  const int warp = warp_index();
  if (warp >= Roles::kFirstMathWarp) {
    set_registers<Roles::kAtLaunch, Gemm::kMathRegisters>();
    MmaConsumer<Gemm>(problem, warp - Roles::kFirstMathWarp).run();
    return;
  }
  // All warps of a warpgroup must change their registers at the same instruction.
  if constexpr (Roles::kTeams == 0)
    set_registers<Roles::kAtLaunch, Roles::kLeftover>();
  if (warp >= Roles::kProducerWarp) {
    if constexpr (Roles::kTeams > 0)
      set_registers<Roles::kAtLaunch, Roles::kProducerRegisters>();
    if (warp == Roles::kProducerWarp && elect_one_lane())
      run_tma_producer(a, b, problem);
  } else {
    if constexpr (Roles::kTeams > 0)
      set_registers<Roles::kAtLaunch, Roles::kEpilogueRegisters>();
    prologue();
    u32 turn = 0;
    TileQueue<Gemm>::for_each_tile(problem, [&](const WorkTile &work) {
      const Accumulator<Gemm> accumulator{work, turn++};
      epilogue(accumulator);
      accumulator.release();
    });
  }
}

} // namespace te
