// How the clusters of a generated GEMM get their tiles.
//
// Each starts with the tile of its own number, and draws the others from a counter. So a cluster
// that another kernel keeps off the card holds up only one tile, which takes the place of the first
// cluster to finish.

#pragma once

#include "gemm/accumulator.cuh"
#include "sm90/hopper.cuh"

namespace te::hopper {

// The producer of a cluster's first CTA draws, and sends each number to a slot in every CTA. Every
// tile takes at least one stage, so no role falls more than kStages + 3 tiles behind it, and a slot
// has been read before its turn comes again.
template <class Gemm>
class TileQueue {
public:
  static constexpr u32 kSlots = 16, kFirst = Accumulator<Gemm>::kOffset + Accumulator<Gemm>::kBytes;
  static constexpr u32 kEnd = kFirst + 12 * kSlots;
  static_assert(kSlots > Gemm::kStages + 3);

  static TE_DEVICE void initialize() {
    for (u32 slot = 0; slot < kSlots; ++slot)
      filled(slot).initialize(1);
  }

  // Calls `visit` with each tile of this CTA. The producer is one thread, and the others whole
  // warps.
  template <bool IsProducer = false, class Visit>
  static TE_DEVICE void for_each_tile(const Problem<Gemm> &problem, Visit visit) {
    const TileOrder<Gemm> order(problem);
    const bool draws = IsProducer && cta_index() % Gemm::kCluster == 0;
    TE_NO_UNROLL
    for (u32 turn = 0, number = cta_index() / Gemm::kCluster; number < order.count(); ++turn) {
      // There is one draw for each tile, so the last puts the counter back to zero.
      const u32 drawn =
          draws ? atomic_increment_below(reinterpret_cast<u32 *>(problem.counter), order.count())
                : 0;
      visit(order.locate(number));
      if constexpr (IsProducer)
        filled(turn).arrive_expecting(4);
      for (u32 rank = 0; draws && rank < Gemm::kCluster; ++rank)
        send_word(rank, address(turn), drawn + cta_count() / Gemm::kCluster, filled(turn));
      filled(turn).wait(turn / kSlots % 2);
      number = to_bits(load_shared(address(turn)));
      // The shuffle tells the compiler that the tile is the same in a whole warp.
      if constexpr (!IsProducer)
        number = shuffle_bits(number, 0);
    }
  }

private:
  static TE_DEVICE u32 start() { return shared_address(shared_memory()) + kFirst; }
  static TE_DEVICE Barrier filled(u32 turn) { return {start() + turn % kSlots * 8}; }
  static TE_DEVICE u32 address(u32 turn) { return start() + 8 * kSlots + turn % kSlots * 4; }
};

} // namespace te::hopper
