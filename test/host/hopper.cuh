// The device library's hopper.cuh, for a CPU. It has the twins of what attention uses. Shared
// memory has the addresses from zero on.

#pragma once

#include "sm90/descriptors.cuh"

#define TE_TENSOR_MAP const te::host::TensorMap *

namespace te {
using TensorMapRef = const host::TensorMap *;
}

namespace te::hopper {

inline u32 shared_address(const void *pointer) {
  return u32(static_cast<const u8 *>(pointer) - shared_memory());
}

template <class T>
T &shared_at(u32 address) {
  return *reinterpret_cast<T *>(shared_memory() + address);
}

inline int warp_index() { return thread_index() / host::kWarpSize; }
inline void sync_warp(host::Site site = {}) { host::exchangeInWarp(0, site); }

inline bool elect_one_lane(host::Site site = {}) {
  sync_warp(site);
  return thread_index() % host::kWarpSize == 7;
}

template <int From, int To>
void set_registers() {}

// All lanes of a warp wait together.
template <class Condition>
void wait_until(Condition holds, host::Site site) {
  while (ballot(holds(), site) != ~0u)
    host::letOtherWarpsRun(site);
}

template <int Threads>
void arrive_at(int barrier) {
  host::arriveAtNamed(barrier, Threads);
}

template <int Threads>
void wait_at(int barrier, host::Site site = {}) {
  const u32 round = host::arriveAtNamed(barrier, Threads);
  wait_until([&] { return host::getRound(barrier) != round; }, site);
}

struct Barrier {
  u32 address;

  void initialize(u32 arrivals) const { host::initializeBarrier(address, arrivals); }
  void arrive() const { host::arrive(address, 0); }
  void arrive_expecting(u32 bytes) const { host::arrive(address, bytes); }
  void wait(u32 parity, host::Site site = {}) const {
    wait_until([&] { return host::hasPhaseEnded(address, parity); }, site);
  }
};

inline void prefetch(TensorMapRef) {}

struct BoxCoordinates {
  int byte, row, layer;
};

inline void copy_box(u32 target, TensorMapRef map, BoxCoordinates at, Barrier done) {
  host::copyBox(target, *map, at.byte, at.row, at.layer, done.address);
}

inline void copy_bytes(u32 target, const void *source, u32 bytes, Barrier done) {
  host::copyBytes(target, source, bytes, done.address);
}

inline void add_box(TensorMapRef map, int column, int row, u32 source) {
  host::writeBox(*map, column, row, source, /*adds=*/true);
}

inline void store_box(TensorMapRef map, int column, int row, u32 source) {
  host::writeBox(*map, column, row, source, /*adds=*/false);
}

inline void await_copies_out() { host::completeAdditions(); }

inline void add_four(float *target, u32 source) {
  for (int index = 0; index < 4; ++index)
    target[index] += shared_at<float>(source + 4 * index);
}

// The first CTA draws every tile, so no turn can be awaited, and none may be passed over.
inline void await_turn(const u32 *semaphore, u32 turn) {
  sync_warp();
  if (*semaphore != turn)
    __builtin_trap();
}

inline void pass_turn(u32 *semaphore, u32 turn) { *semaphore = turn; }
inline void publish_to_copies() {}

inline float load_shared(u32 address) { return shared_at<float>(address); }

template <int Count>
void load_shared(u32 address, float (&values)[Count]) {
  for (int index = 0; index < Count; ++index)
    values[index] = shared_at<float>(address + 4 * index);
}

inline void store_shared(u32 address, float value) { shared_at<float>(address) = value; }

inline void store_shared(u32 address, float first, float second) {
  shared_at<u64>(address) = u64(to_bits(second)) << 32 | to_bits(first);
}

inline void store_matrices(u32 address, const u32 (&pairs)[4], host::Site site = {}) {
  const u32 *rows = host::exchangeInWarp(address, site);
  const int lane = thread_index() % host::kWarpSize;
  for (int matrix = 0; matrix < 4; ++matrix)
    shared_at<u32>(rows[8 * matrix + lane / 4] + lane % 4 * 4) = pairs[matrix];
}

} // namespace te::hopper
