// Hopper's asynchronous copies, barriers and clusters. Shared memory is named by 32-bit addresses.

#pragma once

#include "core/platform.cuh"

namespace te {

// A CUtensorMap, which the runtime fills in.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

} // namespace te

namespace te::hopper {

constexpr int kWarpGroup = 128;

TE_DEVICE u32 shared_address(const void *pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Through a shuffle, which tells the compiler that it is the same in a whole warp.
TE_DEVICE int warp_index() { return __shfl_sync(~0u, thread_index() / 32, 0); }

TE_DEVICE bool elect_one_lane() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// A whole warpgroup changes from `From` registers for each thread to `To`.
template <int From, int To>
TE_DEVICE void set_registers() {
  if constexpr (To > From)
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(To));
  else if constexpr (To < From)
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(To));
}

// Also makes the barriers that have been initialized visible to the cluster.
TE_DEVICE void sync_cluster() {
  __syncthreads();
  asm volatile("fence.mbarrier_init.release.cluster;"
               "barrier.cluster.arrive.relaxed.aligned;"
               "barrier.cluster.wait.aligned;" ::
                   : "memory");
}

// A numbered barrier of the CTA, at which `Threads` threads wait or only arrive.
template <int Threads>
TE_DEVICE void wait_at(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(Threads) : "memory");
}

template <int Threads>
TE_DEVICE void arrive_at(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(Threads) : "memory");
}

// A phase ends when all its arrivals and all the bytes that they announced have come.
struct Barrier {
  u32 address;

  TE_DEVICE void initialize(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }

  TE_DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  TE_DEVICE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Arrives at the barrier that the cluster's CTA `rank` has in the same place.
  TE_DEVICE void arrive_in(u32 rank) const {
    asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
                 "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address),
                 "r"(rank)
                 : "memory");
  }

  // Waits for the end of the latest phase of that parity. Before the first, parity 1 has ended.
  TE_DEVICE void wait(u32 parity) const {
    u32 ended;
    do {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
                   "selp.b32 %0, 1, 0, p; }"
                   : "=r"(ended)
                   : "r"(address), "r"(parity)
                   : "memory");
    } while (!ended);
  }
};

TE_DEVICE void prefetch(const TensorMap &map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// The first element of a tensor map's box.
struct BoxCoordinates {
  int byte, row, layer;
};

// Copies a box, with zeros for what lies outside the map.
TE_DEVICE void copy_box(u32 target, const TensorMap &map, BoxCoordinates at, Barrier done) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(target),
               "l"(&map), "r"(at.byte), "r"(at.row), "r"(at.layer), "r"(done.address)
               : "memory");
}

// As copy_box, to the same place in both CTAs of a cluster, and to the barrier of each.
TE_DEVICE void copy_box_to_both(u32 target, const TensorMap &map, BoxCoordinates at, Barrier done) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(target),
               "l"(&map), "r"(at.byte), "r"(at.row), "r"(at.layer), "r"(done.address),
               "h"(u16(0b11))
               : "memory");
}

// Both addresses and the length are multiples of 16.
TE_DEVICE void copy_bytes(u32 target, const void *source, u32 bytes, Barrier done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1], %2, [%3];" ::"r"(target),
               "l"(source), "r"(bytes), "r"(done.address)
               : "memory");
}

// The same from shared memory, which must stay as it is until await_copies_out.
TE_DEVICE void copy_out(void *target, u32 source, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(target),
               "r"(source), "r"(bytes)
               : "memory");
}

// Returns when this thread's copies have read their sources.
TE_DEVICE void await_copies_out() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Orders the stores to shared memory that this thread has seen before its later copies out of it.
TE_DEVICE void publish_to_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

TE_DEVICE float load_shared(u32 address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address));
  return value;
}

TE_DEVICE void load_shared(u32 address, float (&pair)[2]) {
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(pair[0]), "=f"(pair[1]) : "r"(address));
}

TE_DEVICE void store_shared(u32 address, float first, float second) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(first), "f"(second)
               : "memory");
}

// A warp stores four 8 x 8 matrices of 16-bit elements. Lane l holds a pair from row l / 4 of each,
// and gives the address of row l % 8 of matrix l / 8.
TE_DEVICE void store_matrices(u32 address, const u32 (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

} // namespace te::hopper
