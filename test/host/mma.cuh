// The device library's mma.cuh, for a CPU.

#pragma once

#include "core/formats.cuh"

#define TE_HAS_FP8_MMA (TE_HOST_ARCH == 89 || TE_HOST_ARCH >= 120)
#define TE_HAS_SCALED_MMA (TE_HOST_ARCH >= 120)

namespace te::mma_sync {

inline void copy_chunk(u8 *shared, const u8 *global, u32 bytes) {
  alignas(16) u8 chunk[16] = {};
  if (bytes > 16 || (bytes > 0 && reinterpret_cast<u64>(global) % 16 != 0))
    __builtin_trap();
  if (bytes > 0)
    __builtin_memcpy(chunk, global, bytes);
  copy_async_if<16, false>(true, shared, chunk);
}

template <bool Transposes>
void load_matrices(u32 (&pairs)[4], const u8 *row, host::Site site = {}) {
  host::loadMatrices(pairs, u32(row - shared_memory()), Transposes, site);
}

inline u32 multiply_f16_pairs(u32 a, u32 b) {
  return pack_f16(unpack_f16(u16(a)) * unpack_f16(u16(b)),
                  unpack_f16(u16(a >> 16)) * unpack_f16(u16(b >> 16)));
}

template <class T>
constexpr host::Format kFormat = is_same<T, bf16>   ? host::Format::BF16
                                 : is_same<T, f16>  ? host::Format::F16
                                 : is_same<T, e4m3> ? host::Format::E4M3
                                 : is_same<T, e5m2> ? host::Format::E5M2
                                                    : host::Format::E2M1;

template <class A, class B>
void mma(float (&sums)[4], const u32 *a, const u32 *b, host::Site site = {}) {
  static_assert(kBitsOf<A> == 16 || (kBitsOf<A> == 8 && TE_HAS_FP8_MMA));
  host::multiplyInWarp(sums, {kFormat<A>, a, nullptr}, {kFormat<B>, b, nullptr}, site);
}

template <class A, class B>
void scaled_mma(float (&sums)[4], const u32 *a, const u32 *b, u32 a_scales, u32 b_scales,
                host::Site site = {}) {
  host::multiplyInWarp(sums, {kFormat<A>, a, &a_scales}, {kFormat<B>, b, &b_scales}, site);
}

} // namespace te::mma_sync
