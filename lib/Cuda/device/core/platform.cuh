// All that the device library asks of the GPU. The other headers are portable C++ on top of this
// one, which the tests replace to run kernels on a CPU. It includes nothing, to keep NVRTC quick.

#pragma once

#define TE_DEVICE __device__ __forceinline__
#define TE_CONSTANT __device__ const
#define TE_UNROLL _Pragma("unroll")
#define TE_NO_UNROLL _Pragma("unroll 1")
#define TE_PRAGMA(text) _Pragma(#text)
#define TE_UNROLL_BY(count) TE_PRAGMA(unroll count)
#define TE_KERNEL(threads, occupancy)                                                              \
  extern "C" __global__ void __launch_bounds__(threads, occupancy)
// Under --run-on, kernels use only what both the plan's target and the card have.
#if defined(TE_PLAN_ARCH) && TE_PLAN_ARCH < __CUDA_ARCH__
#define TE_ARCH TE_PLAN_ARCH
#else
#define TE_ARCH __CUDA_ARCH__
#endif
#define TE_HAS_FP8_CONVERSION (TE_ARCH >= 890)
#define TE_HAS_FP4_CONVERSION (TE_ARCH >= 1000)

namespace te {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

TE_DEVICE int thread_index() { return int(threadIdx.x); }
TE_DEVICE u32 cta_index() { return blockIdx.x; }
TE_DEVICE u32 cta_count() { return gridDim.x; }

// From Hopper on a kernel is launched while the one before it still runs, and must call this before
// it touches device memory. The result is always true, which the compiler cannot know: it would
// move loads of read-only data across the wait, but does not move them out of a branch.
TE_DEVICE bool await_previous_kernel() {
  u32 shared_bytes = 0;
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;"
               "mov.u32 %0, %%dynamic_smem_size;"
               : "=r"(shared_bytes)::"memory");
#endif
  return shared_bytes != 1;
}

TE_DEVICE u8 *shared_memory() {
  extern __shared__ __align__(1024) u8 memory[];
  return memory;
}

// In a GEMM only the first threads run tile programs, and for those they are the CTA.
TE_DEVICE void sync_cta() {
#ifdef TE_EPILOGUE_THREADS
  asm volatile("bar.sync 0, %0;" ::"n"(TE_EPILOGUE_THREADS) : "memory");
#else
  __syncthreads();
#endif
}

// A barrier for one of up to 15 teams, each of `threads` threads in whole warps.
TE_DEVICE void sync_team(int team, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(team + 1), "r"(threads) : "memory");
}

// All 32 lanes of a warp take part in a shuffle.
TE_DEVICE float shuffle(float value, int lane) { return __shfl_sync(~0u, value, lane); }
TE_DEVICE float shuffle_xor(float value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
TE_DEVICE u32 warp_max(u32 value) { return __reduce_max_sync(~0u, value); }
TE_DEVICE u32 warp_sum(u32 value) { return __reduce_add_sync(~0u, value); }
// A bit for each lane whose `condition` holds.
TE_DEVICE u32 ballot(bool condition) { return __ballot_sync(~0u, condition); }
TE_DEVICE u32 count_bits(u32 bits) { return __popc(bits); }

TE_DEVICE void atomic_max(u32 *target, u32 value) { atomicMax(target, value); }
// In a kernel that also has a fence, atomicMax would wait for a result that nobody reads.
TE_DEVICE void atomic_max_global(u32 *target, u32 value) {
  asm volatile("red.global.max.u32 [%0], %1;" ::"l"(target), "r"(value) : "memory");
}
TE_DEVICE void atomic_add(u64 *target, u64 value) { atomicAdd(target, value); }
// Gives the value before.
TE_DEVICE u32 atomic_increment(u32 *target) { return atomicAdd(target, 1u); }
// The same, but the value after `end - 1` is zero.
TE_DEVICE u32 atomic_increment_below(u32 *target, u32 end) { return atomicInc(target, end - 1); }
// Gives whether `*target` was `expected`, and so has been replaced.
TE_DEVICE bool atomic_replace(u64 *target, u64 expected, u64 value) {
  return atomicCAS(target, expected, value) == expected;
}

// Sees what other CTAs write meanwhile.
template <class T>
TE_DEVICE T load_coherent(const T *source) {
  return *static_cast<const volatile T *>(source);
}

// Orders this thread's accesses before it and after it, for all CTAs.
TE_DEVICE void fence_device() { __threadfence(); }

// Stores one, two or four words. As an `if`, this would be a branch with its own address
// arithmetic.
template <int Words>
TE_DEVICE void store_if(bool condition, void *global, const u32 *words) {
#define TE_IF "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p "
  if constexpr (Words == 1)
    asm volatile(TE_IF "st.global.b32 [%1], %2; }" ::"r"(u32(condition)), "l"(global),
                 "r"(words[0]));
  else if constexpr (Words == 2)
    asm volatile(TE_IF "st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(u32(condition)), "l"(global),
                 "r"(words[0]), "r"(words[1]));
  else
    asm volatile(TE_IF "st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(u32(condition)),
                 "l"(global), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

// The same for one byte or one word, given by its bits.
template <int Bytes>
TE_DEVICE void store_entry_if(bool condition, void *global, u32 bits) {
  if constexpr (Bytes == 1)
    asm volatile(TE_IF "st.global.u8 [%1], %2; }" ::"r"(u32(condition)), "l"(global), "r"(bits));
  else
    store_if<1>(condition, global, &bits);
}

// Gives zero unless `condition` holds. The kernel must not write to this memory.
template <int Bytes>
TE_DEVICE u32 load_entry_if(bool condition, const void *global) {
  u32 bits = 0;
  if constexpr (Bytes == 1)
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.nc.u8 %0, [%2]; }"
                 : "+r"(bits)
                 : "r"(u32(condition)), "l"(global));
  else
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.nc.b32 %0, [%2]; }"
                 : "+r"(bits)
                 : "r"(u32(condition)), "l"(global));
  return bits;
}

// Starts to copy 8 or 16 bytes to shared memory. A thread's copies complete in batches, in order.
template <int Bytes, bool ThroughL1>
TE_DEVICE void copy_async_if(bool condition, void *shared, const void *global) {
  const u32 target = u32(__cvta_generic_to_shared(shared));
  if constexpr (Bytes == 8 || ThroughL1)
    asm volatile(TE_IF "cp.async.ca.shared.global [%1], [%2], %3; }" ::"r"(u32(condition)),
                 "r"(target), "l"(global), "n"(Bytes)
                 : "memory");
  else
    asm volatile(TE_IF "cp.async.cg.shared.global [%1], [%2], 16; }" ::"r"(u32(condition)),
                 "r"(target), "l"(global)
                 : "memory");
}
#undef TE_IF

TE_DEVICE void close_batch() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int StillPending>
TE_DEVICE void await_batches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(StillPending) : "memory");
}

TE_DEVICE u32 to_bits(float value) { return __float_as_uint(value); }
TE_DEVICE float from_bits(u32 bits) { return __uint_as_float(bits); }

// Each nibble of `selector`, lowest first, picks one of the bytes of `low` (0-3) and `high` (4-7).
TE_DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  return __byte_perm(low, high, selector);
}

// Unlike a shift and an or, this merges into the conversions that give the halves.
TE_DEVICE u32 join_halves(u16 low, u16 high) {
  u32 word;
  asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(low), "h"(high));
  return word;
}

// The special function unit: about two units in the last place, with subnormals flushed. Sine and
// cosine are good to 2^-20 between -pi and pi.
TE_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TE_DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TE_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TE_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

TE_DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

TE_DEVICE float fast_sin(float x) { return __sinf(x); }
TE_DEVICE float fast_cos(float x) { return __cosf(x); }
TE_DEVICE float reciprocal_root(float x) { return rsqrtf(x); }

// Conversions round to nearest even, and put `low` in the low bits.
TE_DEVICE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// For each half, the larger magnitude, with any sign. NaNs in `pair` are skipped. Before sm_86,
// `largest` must be zero or an earlier result.
TE_DEVICE u32 raise_bf16_pair(u32 largest, u32 pair) {
#if TE_ARCH >= 860
  asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(largest) : "r"(pair));
#else
  asm("max.bf16x2 %0, %0, %1;" : "+r"(largest) : "r"(pair & 0x7FFF7FFFu));
#endif
  return largest;
}

TE_DEVICE u32 fma_bf16_pair(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

TE_DEVICE u32 pack_f16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// The same, but negative numbers become zero.
TE_DEVICE u32 pack_f16_relu(float low, float high) {
  u32 pair;
  asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

TE_DEVICE float unpack_f16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

#if TE_HAS_FP8_CONVERSION
TE_DEVICE u16 pack_e4m3(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

// Gives a pair of FP16.
TE_DEVICE u32 unpack_e4m3(u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

TE_DEVICE u16 pack_e5m2(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
#endif

#if TE_HAS_FP4_CONVERSION
TE_DEVICE u32 pack_e2m1(float low, float high) {
  u32 pair;
  asm("{ .reg .b8 codes; cvt.rn.satfinite.e2m1x2.f32 codes, %1, %2; cvt.u32.u8 %0, codes; }"
      : "=r"(pair)
      : "f"(high), "f"(low));
  return pair;
}

// The code of the next power of two at or above `value`, saturating.
TE_DEVICE u32 ceil_e8m0(float value) {
  u16 pair;
  asm("cvt.rp.satfinite.ue8m0x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
  return pair & 0xFFu;
}
#endif

} // namespace te
