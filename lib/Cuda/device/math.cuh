// The elementwise functions of te_kernel.compute.

#pragma once

#include "platform.cuh"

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
TE_DEVICE float floor_to_power_of_two(float x) { return from_bits(to_bits(x) & 0xFF800000u); }

// Takes whole turns off an angle. With 2 pi in two parts, a million radians lose only 2^-22.
TE_DEVICE float wrap_angle(float angle) {
  constexpr float kRounder = 0x1.8p23f;
  float turns = fmaf(angle, 0.159154943f, kRounder) - kRounder;
  return fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, angle));
}

TE_DEVICE float sin(float x) { return fast_sin(wrap_angle(x)); }
TE_DEVICE float cos(float x) { return fast_cos(wrap_angle(x)); }

} // namespace te::math
