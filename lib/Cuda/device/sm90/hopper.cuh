// Hopper's asynchronous copies, barriers and clusters. Shared memory is named by 32-bit addresses.

#pragma once

#include "sm90/descriptors.cuh"

#define TE_TENSOR_MAP const __grid_constant__ te::TensorMap

namespace te {

// A CUtensorMap, which the runtime fills in.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// How a kernel passes a TE_TENSOR_MAP on.
using TensorMapRef = const TensorMap &;

} // namespace te

namespace te::hopper {

TE_DEVICE u32 shared_address(const void *pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Through a shuffle, which tells the compiler that it is the same in a whole warp.
TE_DEVICE int warp_index() { return __shfl_sync(~0u, thread_index() / 32, 0); }

TE_DEVICE bool elect_one_lane() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

TE_DEVICE void sync_warp() { __syncwarp(); }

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

// Stores a word in the cluster's CTA `rank`, as four of the bytes that its barrier expects.
TE_DEVICE void send_word(u32 rank, u32 address, u32 word, Barrier done) {
  asm volatile("{ .reg .b32 target, barrier;"
               "mapa.shared::cluster.u32 target, %1, %0; mapa.shared::cluster.u32 barrier, %3, %0;"
               "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32"
               " [target], %2, [barrier]; }" ::"r"(rank),
               "r"(address), "r"(word), "r"(done.address)
               : "memory");
}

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

// The same, but L2 adds the numbers to those at `target`, and rounds to the nearest. FP32
// subnormals may count as zero.
#define TE_ADD_OUT(T, type)                                                                        \
  TE_DEVICE void add_out(T *target, u32 source, u32 bytes) {                                       \
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add." type                    \
                 " [%0], [%1], %2;" ::"l"(target),                                                 \
                 "r"(source), "r"(bytes)                                                           \
                 : "memory");                                                                      \
  }
TE_ADD_OUT(float, "f32")
TE_ADD_OUT(bf16, "noftz.bf16")
TE_ADD_OUT(f16, "noftz.f16")
#undef TE_ADD_OUT

// Returns when this thread's copies have read their sources.
TE_DEVICE void await_copies_out() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Adds a box of FP32 numbers to device memory. Its coordinates must not be negative.
TE_DEVICE void add_box(const TensorMap &map, int column, int row, u32 source) {
  asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group"
               " [%0, {%1, %2, 0}], [%3];" ::"l"(&map),
               "r"(column), "r"(row), "r"(source)
               : "memory");
}

// The same, but it replaces what is there.
TE_DEVICE void store_box(const TensorMap &map, int column, int row, u32 source) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group"
               " [%0, {%1, %2, 0}], [%3];" ::"l"(&map),
               "r"(column), "r"(row), "r"(source)
               : "memory");
}

// Adds four FP32 numbers from shared memory to device memory.
TE_DEVICE void add_four(float *target, u32 source) {
  asm volatile("{ .reg .f32 a, b, c, d; ld.shared.v4.f32 {a, b, c, d}, [%1];"
               "red.global.add.v4.f32 [%0], {a, b, c, d}; }" ::"l"(target),
               "r"(source)
               : "memory");
}

// Waits until a semaphore has reached `turn`. Later copies and additions come after those that were
// passed on to it.
TE_DEVICE void await_turn(const u32 *semaphore, u32 turn) {
  u32 value;
  do {
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(semaphore) : "memory");
  } while (value < turn);
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// Raises a semaphore to `turn`, once the copies that this thread has awaited have been written.
TE_DEVICE void pass_turn(u32 *semaphore, u32 turn) {
  asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;"
               "red.release.gpu.max.u32 [%0], %1;" ::"l"(semaphore),
               "r"(turn)
               : "memory");
}

// Orders the stores to shared memory that this thread has seen before later copies and products.
TE_DEVICE void publish_to_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

TE_DEVICE float load_shared(u32 address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address));
  return value;
}

TE_DEVICE void load_shared(u32 address, float (&pair)[2]) {
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(pair[0]), "=f"(pair[1]) : "r"(address));
}

TE_DEVICE void load_shared(u32 address, float (&four)[4]) {
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(four[0]), "=f"(four[1]), "=f"(four[2]), "=f"(four[3])
               : "r"(address));
}

TE_DEVICE void store_shared(u32 address, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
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
