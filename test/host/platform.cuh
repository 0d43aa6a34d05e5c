// The device library's platform.cuh, for a CPU. Each function here is the twin of one there.

#pragma once

#include "Simulator.h"

#define TE_DEVICE inline
#define TE_CONSTANT const
#define TE_UNROLL
#define TE_UNROLL_BY(count)
#define TE_NO_UNROLL
#define TE_KERNEL(threads, occupancy)                                                              \
  constexpr int kSimulatedThreads = threads;                                                       \
  static void
#define TE_HAS_FP8_CONVERSION (TE_HOST_ARCH >= 89)
#define TE_HAS_FP4_CONVERSION (TE_HOST_ARCH >= 100)

// Declared by hand, because <cmath> would take longer to compile than most kernels.
extern "C" {
float cosf(float) noexcept;
float erff(float) noexcept;
float expf(float) noexcept;
float fabsf(float) noexcept;
float floorf(float) noexcept;
float fmaf(float, float, float) noexcept;
float fmaxf(float, float) noexcept;
float fminf(float, float) noexcept;
float log1pf(float) noexcept;
float log2f(float) noexcept;
float logf(float) noexcept;
float rintf(float) noexcept;
float sinf(float) noexcept;
float tanhf(float) noexcept;
float sqrtf(float) noexcept;
float powf(float, float) noexcept;
}

namespace te {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

inline int thread_index() { return host::getThreadIndex(); }
inline u32 cta_index() { return host::getCtaIndex(); }
inline u32 cta_count() { return host::getCtaCount(); }
inline bool await_previous_kernel() { return true; }
inline u8 *shared_memory() { return host::getSharedMemory(); }

inline void sync_cta(host::Site site = {}) { host::waitForCta(site); }

// Teams take the same steps, so here they wait for each other too.
inline void sync_team(int, int, host::Site site = {}) { host::waitForCta(site); }

inline u32 to_bits(float value) { return __builtin_bit_cast(u32, value); }
inline float from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }

inline float shuffle(float value, int lane, host::Site site = {}) {
  return from_bits(host::exchangeInWarp(to_bits(value), site)[lane & (host::kWarpSize - 1)]);
}

inline float shuffle_xor(float value, int mask, host::Site site = {}) {
  return shuffle(value, thread_index() ^ mask, site);
}

inline u32 warp_max(u32 value, host::Site site = {}) {
  const u32 *values = host::exchangeInWarp(value, site);
  for (int lane = 0; lane < host::kWarpSize; ++lane)
    value = values[lane] > value ? values[lane] : value;
  return value;
}

inline u32 warp_sum(u32 value, host::Site site = {}) {
  const u32 *values = host::exchangeInWarp(value, site);
  u32 sum = 0;
  for (int lane = 0; lane < host::kWarpSize; ++lane)
    sum += values[lane];
  return sum;
}

inline u32 ballot(bool condition, host::Site site = {}) {
  return warp_sum(u32(condition) << thread_index() % host::kWarpSize, site);
}

inline u32 count_bits(u32 bits) { return __builtin_popcount(bits); }

// One thread runs at a time.
inline void atomic_max(u32 *target, u32 value) { *target = value > *target ? value : *target; }
inline void atomic_max_global(u32 *target, u32 value) { atomic_max(target, value); }
inline void atomic_add(u64 *target, u64 value) { *target += value; }
inline u32 atomic_increment(u32 *target) { return (*target)++; }
inline bool atomic_replace(u64 *target, u64 expected, u64 value) {
  const bool matches = *target == expected;
  *target = matches ? value : *target;
  return matches;
}

template <class T>
T load_coherent(const T *source) {
  return *source;
}

inline void fence_device() {}

template <int Words>
void store_if(bool condition, void *global, const u32 *words) {
  struct alignas(4 * Words) Aligned {
    u32 words[Words];
  };
  for (int word = 0; condition && word < Words; ++word)
    static_cast<Aligned *>(global)->words[word] = words[word];
}

template <int Bytes>
void store_entry_if(bool condition, void *global, u32 bits) {
  if (condition && Bytes == 1)
    *static_cast<u8 *>(global) = u8(bits);
  else
    store_if<1>(condition, global, &bits);
}

template <int Bytes>
u32 load_entry_if(bool condition, const void *global) {
  if (!condition)
    return 0;
  return Bytes == 1 ? *static_cast<const u8 *>(global)
                    : to_bits(*static_cast<const float *>(global));
}

template <int Bytes, bool ThroughL1>
void copy_async_if(bool condition, void *shared, const void *global) {
  constexpr int kPieces = Bytes / int(sizeof(host::Piece));
  struct alignas(Bytes) Aligned {
    host::Piece pieces[kPieces];
  };
  for (int piece = 0; condition && piece < kPieces; ++piece)
    host::copyLater(&static_cast<Aligned *>(shared)->pieces[piece],
                    static_cast<const Aligned *>(global)->pieces[piece]);
}

inline void close_batch() { host::closeBatch(); }

template <int StillPending>
void await_batches() {
  host::completeBatches(StillPending);
}

inline u32 join_halves(u16 low, u16 high) { return u32(high) << 16 | low; }

inline u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u64 bytes = u64(high) << 32 | low;
  u32 result = 0;
  for (int index = 0; index < 4; ++index)
    result |= u32(bytes >> 8 * (selector >> 4 * index & 7) & 0xFF) << 8 * index;
  return result;
}

inline float fast_exp2(float x) { return host::approximateExp2(x); }
inline float fast_log2(float x) { return log2f(x); }
inline float fast_reciprocal(float x) { return host::approximateReciprocal(x); }
// The unit's result has 11 good bits.
inline float fast_tanh(float x) { return from_bits((to_bits(tanhf(x)) + 0x7FFu) & ~0xFFFu); }
inline float max_or_nan(float a, float b) {
  if (a != a || b != b)
    return from_bits(0x7FFFFFFFu);
  return a == b ? from_bits(to_bits(a) & to_bits(b)) : fmaxf(a, b);
}
inline float fast_sin(float x) { return host::approximateSin(x); }
inline float fast_cos(float x) { return host::approximateCos(x); }
inline float reciprocal_root(float x) { return host::approximateReciprocalRoot(x); }

inline u32 pack_bf16(float low, float high) {
  return host::packPair(host::Format::BF16, low, high);
}
inline u32 raise_bf16_pair(u32 largest, u32 pair) {
  u32 result = 0;
  for (u32 shift = 0; shift < 32; shift += 16) {
    const u32 a = largest >> shift & 0x7FFF, b = pair >> shift & 0x7FFF;
    result |= (b > a && b <= 0x7F80 ? b : a) << shift;
  }
  return TE_HOST_ARCH >= 86 ? result | ((largest ^ pair) & 0x80008000u) : result;
}
inline u32 fma_bf16_pair(u32 a, u32 b, u32 c) {
  auto at = [&](u32 shift) {
    auto half = [&](u32 pair) { return from_bits(pair >> shift << 16); };
    return fmaf(half(a), half(b), half(c));
  };
  return pack_bf16(at(0), at(16));
}
inline u32 pack_f16(float low, float high) { return host::packPair(host::Format::F16, low, high); }
inline u32 pack_f16_relu(float low, float high) {
  auto convert = [](float x) { return x != x ? 0x7FFF : x > 0 ? pack_f16(x, 0) : 0; };
  return convert(low) | convert(high) << 16;
}
inline float unpack_f16(u16 bits) { return host::decodeF16(bits); }

#if TE_HAS_FP8_CONVERSION
inline u16 pack_e4m3(float low, float high) {
  return u16(host::packPair(host::Format::E4M3, low, high));
}

inline u32 unpack_e4m3(u16 pair) {
  auto decode = [](int code) {
    const int exponent = code >> 3 & 0xF, steps = (code & 7) + (exponent ? 8 : 0);
    const float magnitude = float(steps << (exponent ? exponent - 1 : 0)) / 512;
    return (code & 0x7F) == 0x7F ? from_bits(0x7FFFFFFFu) : code & 0x80 ? -magnitude : magnitude;
  };
  return pack_f16(decode(pair & 0xFF), decode(pair >> 8));
}

inline u16 pack_e5m2(float low, float high) {
  return u16(host::packPair(host::Format::E5M2, low, high));
}
#endif

#if TE_HAS_FP4_CONVERSION
inline u32 pack_e2m1(float low, float high) {
  return host::packPair(host::Format::E2M1, low, high);
}
inline u32 ceil_e8m0(float value) { return host::ceilToE8M0(value); }
#endif

} // namespace te
