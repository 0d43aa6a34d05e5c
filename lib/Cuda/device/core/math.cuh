// The elementwise functions of te_kernel.compute.

#pragma once

#include "core/formats.cuh"

namespace te::math {

TE_DEVICE float add(float a, float b) { return a + b; }
TE_DEVICE float sub(float a, float b) { return a - b; }
TE_DEVICE float mul(float a, float b) { return a * b; }
TE_DEVICE float div(float a, float b) { return a / b; }
TE_DEVICE float fma(float a, float b, float c) { return fmaf(a, b, c); }
TE_DEVICE float min(float a, float b) { return fminf(a, b); }
TE_DEVICE float max(float a, float b) { return fmaxf(a, b); }
TE_DEVICE float abs(float x) { return fabsf(x); }
TE_DEVICE float tanh(float x) { return tanhf(x); }
TE_DEVICE float erf(float x) { return erff(x); }
TE_DEVICE float rsqrt(float x) { return reciprocal_root(x); }
TE_DEVICE float exp(float x) { return fast_exp2(x * 1.44269504f); }
TE_DEVICE float sigmoid(float x) { return fast_reciprocal(1.0f + exp(-x)); }
TE_DEVICE float if_greater(float a, float b, float x, float y) { return a > b ? x : y; }

TE_DEVICE float neg(float x) { return -x; }
TE_DEVICE float maximum(float a, float b) { return max_or_nan(a, b); }
TE_DEVICE float minimum(float a, float b) { return -max_or_nan(-a, -b); }
TE_DEVICE float sqrt(float x) { return sqrtf(x); }
TE_DEVICE float log(float x) { return logf(x); }
TE_DEVICE float log1p(float x) { return log1pf(x); }
TE_DEVICE float pow(float a, float b) { return powf(a, b); }
TE_DEVICE float sin(float x) { return sinf(x); }
TE_DEVICE float cos(float x) { return cosf(x); }
TE_DEVICE float quick_div(float a, float b) { return a * fast_reciprocal(b); }
TE_DEVICE float quick_tanh(float x) { return fast_tanh(x); }

// Integers and booleans come and go as their bits.
template <class T>
TE_DEVICE T read_as(float x) {
  if constexpr (is_same<T, float>)
    return x;
  else
    return T(to_bits(x));
}

TE_DEVICE float select(float condition, float x, float y) { return to_bits(condition) ? x : y; }
TE_DEVICE float add_i32(float a, float b) { return from_bits(to_bits(a) + to_bits(b)); }
TE_DEVICE float sub_i32(float a, float b) { return from_bits(to_bits(a) - to_bits(b)); }
TE_DEVICE float mul_i32(float a, float b) { return from_bits(to_bits(a) * to_bits(b)); }
TE_DEVICE float min_i32(float a, float b) { return read_as<i32>(a) < read_as<i32>(b) ? a : b; }
TE_DEVICE float max_i32(float a, float b) { return read_as<i32>(a) > read_as<i32>(b) ? a : b; }
TE_DEVICE float and_bits(float a, float b) { return from_bits(to_bits(a) & to_bits(b)); }
TE_DEVICE float or_bits(float a, float b) { return from_bits(to_bits(a) | to_bits(b)); }
TE_DEVICE float xor_bits(float a, float b) { return from_bits(to_bits(a) ^ to_bits(b)); }
TE_DEVICE float from_i32(float x) { return float(read_as<i32>(x)); }
TE_DEVICE float from_u32(float x) { return float(read_as<u32>(x)); }

template <class T, bool Less, bool Equal, bool Greater, bool Unordered>
TE_DEVICE float compare(float lhs, float rhs) {
  const T a = read_as<T>(lhs), b = read_as<T>(rhs);
  return from_bits((Less && a < b) | (Equal && a == b) | (Greater && a > b) |
                   (Unordered && (a != a || b != b)));
}

constexpr float kLargestFloat = 0x1.fffffep127f;

TE_DEVICE bool is_positive_finite(float x) { return x > 0 && x <= kLargestFloat; }

// Whether a slot of delayed scaling has neither learnt a scale nor been given one.
TE_DEVICE bool is_cold(float scale, float newest) {
  return !is_positive_finite(scale == 1 ? newest : scale);
}

// `amax` may be anything unless the slot is cold.
TE_DEVICE float delayed_scale(float scale, float newest, float amax, float limit) {
  if (!is_cold(scale, newest))
    return scale;
  return is_positive_finite(amax) ? fminf(limit / amax, kLargestFloat) : 1;
}

// a / b, rounded down to a power of two and to at most 2^127, for a >= 4 and a finite b > 0. The
// mantissas' difference borrows from the exponents' exactly when the quotient's is below one.
TE_DEVICE float power_of_two_quotient(float a, float b) {
  u32 bits = (to_bits(a) + 0x3F800000u - to_bits(b)) & 0xFF800000u;
  return from_bits(bits < 0x7F000000u ? bits : 0x7F000000u);
}

// For the finite E8M0 values, whose smallest is subnormal.
TE_DEVICE float invert_power_of_two(float x) {
  u32 bits = 0x7F000000u - (to_bits(x) & 0x7F800000u);
  return from_bits(bits > 0x400000u ? bits : 0x400000u);
}

// The next E8M0 value at or above a magnitude, saturating.
TE_DEVICE float ceil_to_power_of_two(float x) {
#if TE_HAS_FP4_CONVERSION
  return widen(e8m0{u8(ceil_e8m0(x))});
#else
  constexpr u32 kSmallest = 0x400000u, kLargest = 0x7F000000u;
  const u32 bits = to_bits(x), above = (bits + 0x7FFFFFu) & 0xFF800000u;
  // A NaN fails the comparison, and stays.
  return from_bits(x > from_bits(kSmallest) ? (above < kLargest ? above : kLargest)
                                            : (bits > kSmallest ? bits : kSmallest));
#endif
}

TE_DEVICE float e2m1_spacing(float magnitude) {
  return magnitude < 2 ? 0.5f : magnitude < 4 ? 1.0f : 2.0f;
}

// One of the two E2M1 values around `x`, chosen by the high byte of sixteen random bits.
TE_DEVICE float round_at_random(float x, float bits) {
  float lifted = fmaf(floorf(bits * 0x1p-8f) * 0x1p-8f, e2m1_spacing(fabsf(x)), fabsf(x));
  // From 1 on, E2M1 is FP32 with one bit of mantissa.
  float below = lifted < 0.5f ? 0.0f : lifted < 1 ? 0.5f : from_bits(to_bits(lifted) & 0xFFC00000u);
  return x != x ? 6.0f : from_bits(to_bits(fminf(below, 6.0f)) | (to_bits(x) & 0x80000000u));
}

// Takes whole turns off an angle. With 2 pi in two parts, a million radians lose only 2^-22.
TE_DEVICE float wrap_angle(float angle) {
  constexpr float kRounder = 0x1.8p23f;
  float turns = fmaf(angle, 0.159154943f, kRounder) - kRounder;
  return fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, angle));
}

TE_DEVICE float quick_sin(float x) { return fast_sin(wrap_angle(x)); }
TE_DEVICE float quick_cos(float x) { return fast_cos(wrap_angle(x)); }

} // namespace te::math
