// Hopper's warpgroup products, on operands in shared memory.

#pragma once

#include "core/formats.cuh"

namespace te::hopper {

// Describes rows of 128 bytes along the sum, as TMA leaves them with its 128-byte swizzle. Adding
// `bytes / 16` to a descriptor moves it.
TE_DEVICE u32 describe_rows(u32 shared_address) { return (shared_address & 0x3FFFF) >> 4; }

// Adding this turns it into rows across the sum: boxes of 64 by 64 elements, side by side.
constexpr u32 kBoxBytes = 64 * 128, kTransposedBoxes = kBoxBytes / 16 << 16;

// A descriptor's upper word: that swizzle, and the distance between groups of eight rows.
constexpr u64 kRowLayout = 1ull << 62 | u64(8 * 128 / 16) << 32;

// Keeps the compiler from moving work on `acc` across this point.
template <int Count>
TE_DEVICE void pin(float *acc) {
  TE_UNROLL
  for (int index = 0; index < Count; ++index)
    asm volatile("" : "+f"(acc[index])::"memory");
}

TE_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TE_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Returns when all but the last `Pending` commits are complete.
template <int Pending>
TE_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// clang-format off
#define TE_FIRST_64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, " \
  "%38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, " \
  "%56, %57, %58, %59, %60, %61, %62, %63"
#define TE_SECOND_64 \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, " \
  "%82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, " \
  "%100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, " \
  "%115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define TE_ACC_4(i) "+f"(acc[i]), "+f"(acc[i + 1]), "+f"(acc[i + 2]), "+f"(acc[i + 3])
#define TE_ACC_16(i) TE_ACC_4(i), TE_ACC_4(i + 4), TE_ACC_4(i + 8), TE_ACC_4(i + 12)
#define TE_ACC_64(i) TE_ACC_16(i), TE_ACC_16(i + 16), TE_ACC_16(i + 32), TE_ACC_16(i + 48)

#define TE_WGMMA(types, narrow_modifiers, wide_modifiers) \
  if constexpr (Columns == 128) \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %66, 0;" \
                 "wgmma.mma_async.sync.aligned.m64n128" types " {" TE_FIRST_64 "}, " \
                 "%64, %65, adds, 1, 1" narrow_modifiers "; }" \
                 : TE_ACC_64(0) : "l"(kRowLayout | a), "l"(kRowLayout | b), "r"(u32(adds)), \
                   "n"(int(Gemm::kATransposed)), "n"(int(Gemm::kBTransposed))); \
  else \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %130, 0;" \
                 "wgmma.mma_async.sync.aligned.m64n256" types " {" TE_FIRST_64 ", " TE_SECOND_64 "}, " \
                 "%128, %129, adds, 1, 1" wide_modifiers "; }" \
                 : TE_ACC_64(0), TE_ACC_64(64) : "l"(kRowLayout | a), "l"(kRowLayout | b), \
                   "r"(u32(adds)), "n"(int(Gemm::kATransposed)), "n"(int(Gemm::kBTransposed)))
// clang-format on

// Starts the product of 64 rows of `a` and `Columns` rows of `b` over 32 bytes of each, which
// `adds` to `acc` or replaces them. Lane l of warp w holds, in acc[4 * j + 2 * i + e], row
// 16 * w + 8 * i + l / 4 and column 8 * j + 2 * (l % 4) + e.
template <class Gemm, int Columns>
TE_DEVICE void wgmma(float *acc, u32 a, u32 b, bool adds) {
  static_assert(Columns == 128 || Columns == 256);
  if constexpr (is_same<typename Gemm::A, bf16>) {
    TE_WGMMA("k16.f32.bf16.bf16", ", %67, %68", ", %131, %132");
  } else if constexpr (is_same<typename Gemm::A, f16>) {
    TE_WGMMA("k16.f32.f16.f16", ", %67, %68", ", %131, %132");
  } else if constexpr (is_same<typename Gemm::A, e5m2>) {
    TE_WGMMA("k32.f32.e5m2.e4m3", "", "");
  } else if constexpr (is_same<typename Gemm::B, e5m2>) {
    TE_WGMMA("k32.f32.e4m3.e5m2", "", "");
  } else {
    TE_WGMMA("k32.f32.e4m3.e4m3", "", "");
  }
}

#undef TE_WGMMA
#undef TE_ACC_64
#undef TE_ACC_16
#undef TE_ACC_4
#undef TE_SECOND_64
#undef TE_FIRST_64

} // namespace te::hopper
