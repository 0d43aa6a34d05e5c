// Twins of the GPU's conversions and approximations. They share no code with the device library or
// the interpreter, whose results they are compared with.

#include "Simulator.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

using namespace te::host;

namespace {

struct Layout {
  int bits, mantissaBits, bias;
  /// What too large a value becomes: infinity, or the largest finite value.
  unsigned overflow;
};

constexpr Layout kLayouts[] = {
    {16, 7, 127, 0x7F80}, {16, 10, 15, 0x7C00}, {8, 3, 7, 0x7E}, {8, 2, 15, 0x7B}, {4, 1, 1, 0x7}};

unsigned encode(const Layout &layout, float value) {
  unsigned signBit = 1U << (layout.bits - 1);
  if (std::isnan(value))
    return signBit - 1;
  unsigned sign = std::signbit(value) ? signBit : 0;
  if (std::isinf(value))
    return sign | layout.overflow;
  int exponent = std::max(std::ilogb(value), 1 - layout.bias);
  // The leading one counts as a step of the exponent field, and so does a carry out of rounding.
  auto steps =
      unsigned(std::rint(std::ldexp(std::fabs(double(value)), layout.mantissaBits - exponent)));
  unsigned code = (unsigned(exponent + layout.bias - 1) << layout.mantissaBits) + steps;
  return sign | std::min(code, layout.overflow);
}

float flush(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0F, x) : x; }

/// The unit takes its angle as an FP32 number of turns.
double roundAngle(float x) {
  constexpr double kTurn = 2 * std::numbers::pi;
  return double(x * float(1 / kTurn)) * kTurn;
}

} // namespace

unsigned te::host::packPair(Format format, float low, float high) {
  const Layout &layout = kLayouts[unsigned(format)];
  return encode(layout, low) | encode(layout, high) << layout.bits;
}

unsigned te::host::ceilToE8M0(float value) {
  if (std::isnan(value))
    return 0xFF;
  return unsigned(std::clamp(std::ceil(std::log2(std::fabs(double(value)))) + 127, 0.0, 254.0));
}

float te::host::decodeF16(unsigned short bits) {
  int field = bits >> 10 & 0x1F, mantissa = bits & 0x3FF;
  float magnitude = std::ldexp(float(field ? mantissa + 0x400 : mantissa), std::max(field, 1) - 25);
  if (field == 0x1F)
    magnitude = mantissa ? std::numeric_limits<float>::quiet_NaN() : HUGE_VALF;
  return bits & 0x8000 ? -magnitude : magnitude;
}

float te::host::approximateExp2(float x) { return flush(std::exp2(flush(x))); }
float te::host::approximateReciprocal(float x) { return flush(1 / flush(x)); }
float te::host::approximateReciprocalRoot(float x) { return float(1 / std::sqrt(double(x))); }
float te::host::approximateSin(float x) { return float(std::sin(roundAngle(x))); }
float te::host::approximateCos(float x) { return float(std::cos(roundAngle(x))); }

float te::host::dot(const float *left, const float *right, int count) {
  double sum = 0;
  for (int index = 0; index < count; ++index)
    sum += double(left[index]) * right[index];
  return float(sum);
}
