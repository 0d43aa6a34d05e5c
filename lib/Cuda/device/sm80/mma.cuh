// The tensor cores as one warp drives them, which every target can, and the copies that feed them.
//
// A product is 16 rows by 8 columns, and sums 32 bytes of each. Lane l has the group g = l / 4 and
// the place t = l % 4. Of each 16 bytes it holds word t: `a` has the first 16 bytes of the rows g
// and g + 8 and then their second 16, and `b` has both of column g. The sums are those of the
// columns 2 * t and 2 * t + 1, in row g and then in row g + 8.

#pragma once

#include "core/formats.cuh"

// Between these, ptxas makes FP16 instructions of the FP8 ones, with more additions and registers
// than the mainloop takes for that itself.
#define TE_HAS_FP8_MMA (TE_ARCH == 890 || TE_ARCH >= 1200)
#define TE_HAS_SCALED_MMA (TE_ARCH >= 1200)

namespace te::mma_sync {

// Starts to copy the first `bytes` of 16, and fills up with zeros. It joins the open batch.
TE_DEVICE void copy_chunk(u8 *shared, const u8 *global, u32 bytes) {
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(u32(__cvta_generic_to_shared(shared))),
      "l"(global), "r"(bytes)
      : "memory");
}

// A warp loads four 8 x 8 matrices of 16-bit elements. Lane l gives row l % 8 of matrix l / 8, and
// gets pair t of row g of each matrix, or of column g.
template <bool Transposes>
TE_DEVICE void load_matrices(u32 (&pairs)[4], const u8 *row) {
#define TE_LOAD(layout)                                                                            \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" layout ".shared.b16 {%0, %1, %2, %3}, [%4];"        \
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])                    \
               : "r"(u32(__cvta_generic_to_shared(row)))                                           \
               : "memory")
  if constexpr (Transposes)
    TE_LOAD(".trans");
  else
    TE_LOAD("");
#undef TE_LOAD
}

TE_DEVICE u32 multiply_f16_pairs(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

#define TE_MMA(form, more, ...)                                                                    \
  asm volatile("mma.sync.aligned." form                                                            \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}" more ";"          \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                        \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]),                            \
                 "r"(b[1])__VA_OPT__(, ) __VA_ARGS__)

// Adds the product to `sums`. FP8 needs sm_89.
template <class A, class B>
TE_DEVICE void mma(float (&sums)[4], const u32 *a, const u32 *b) {
  if constexpr (is_same<A, bf16>)
    TE_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "");
  else if constexpr (is_same<A, f16>)
    TE_MMA("m16n8k16.row.col.f32.f16.f16.f32", "");
  else if constexpr (is_same<A, e5m2>)
    TE_MMA("m16n8k32.row.col.f32.e5m2.e4m3.f32", "");
  else if constexpr (is_same<B, e5m2>)
    TE_MMA("m16n8k32.row.col.f32.e4m3.e5m2.f32", "");
  else
    TE_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "");
}

// The same under scales, from sm_120 on: an E8M0 for FP8, in the lowest byte of a word, or four
// E4M3 for FP4. A lane gives those of row g + 8 * (t % 2) and of column g.
template <class A, class B>
TE_DEVICE void scaled_mma(float (&sums)[4], const u32 *a, const u32 *b, u32 a_scales,
                          u32 b_scales) {
#define TE_SCALED(form) TE_MMA(form, ", %10, {0, 0}, %11, {0, 0}", "r"(a_scales), "r"(b_scales))
#define TE_MXFP8(types)                                                                            \
  TE_SCALED("m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32." types ".f32.ue8m0")
  if constexpr (is_same<A, e2m1>)
    TE_SCALED("m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3");
  else if constexpr (is_same<A, e5m2>)
    TE_MXFP8("e5m2.e4m3");
  else if constexpr (is_same<B, e5m2>)
    TE_MXFP8("e4m3.e5m2");
  else
    TE_MXFP8("e4m3.e4m3");
#undef TE_MXFP8
#undef TE_SCALED
}
#undef TE_MMA

} // namespace te::mma_sync
