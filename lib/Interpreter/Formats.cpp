#include "te/Interpreter/Formats.h"

#include "llvm/Support/ErrorHandling.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

using namespace mlir::te;
using interpreter::DataType;

namespace {

constexpr uint32_t kMagnitudeMask = 0x7FFFFFFF;
constexpr uint32_t kInfinityBits = 0x7F800000;
constexpr int kF32MantissaBits = 23;
constexpr int kF32Bias = 127;

/// A format whose exponent is narrower than FP32's.
template <class Code, int MantissaBits, int Bias, uint32_t LargestCode, bool HasInfinity,
          bool Saturates, int Bits = 8 * sizeof(Code)>
struct Minifloat {
  static constexpr uint32_t kSignBit = 1U << (Bits - 1);

  static Code encode(float value) {
    uint32_t magnitude = std::bit_cast<uint32_t>(value) & kMagnitudeMask;
    int exponent = int(magnitude >> kF32MantissaBits) - kF32Bias + Bias;
    uint32_t significand = (magnitude & 0x7FFFFF) | 0x800000;
    // A subnormal result drops more bits; FP32's own subnormals lose them all.
    int dropped = std::min(kF32MantissaBits - MantissaBits + std::max(0, 1 - exponent), 31);
    uint32_t half = (1U << (dropped - 1)) - 1 + (significand >> dropped & 1);
    // The leading one of a normal significand adds the last step of the exponent.
    uint32_t code = ((significand + half) >> dropped) + (std::max(exponent - 1, 0) << MantissaBits);
    code = std::min(code, Saturates ? LargestCode : LargestCode + 1);
    if (magnitude > kInfinityBits)
      return kSignBit - 1;
    return std::signbit(value) ? code | kSignBit : code;
  }

  static float decodeMagnitude(uint32_t code) {
    if (HasInfinity && code == LargestCode + 1)
      return std::numeric_limits<float>::infinity();
    if (code > LargestCode)
      return std::numeric_limits<float>::quiet_NaN();
    int exponent = int(code >> MantissaBits);
    uint32_t significand =
        (code & ((1U << MantissaBits) - 1)) | (exponent ? 1U << MantissaBits : 0);
    return std::ldexp(float(significand), std::max(exponent, 1) - Bias - MantissaBits);
  }

  static auto getDecoder() {
    static const auto table = [] {
      std::array<float, 2 * kSignBit> values{};
      for (uint32_t code = 0; code < kSignBit; ++code) {
        values[code] = decodeMagnitude(code);
        values[code | kSignBit] = -values[code];
      }
      return values;
    }();
    return [values = table.data()](Code code) { return values[code]; };
  }
};

using F16 = Minifloat<uint16_t, 10, 15, 0x7BFF, /*HasInfinity=*/true, /*Saturates=*/false>;
using E4M3 = Minifloat<uint8_t, 3, 7, 0x7E, /*HasInfinity=*/false, /*Saturates=*/true>;
using E5M2 = Minifloat<uint8_t, 2, 15, 0x7B, /*HasInfinity=*/true, /*Saturates=*/true>;
using E2M1 = Minifloat<uint8_t, 1, 1, 0x7, /*HasInfinity=*/false, /*Saturates=*/true, /*Bits=*/4>;

uint8_t encodeE8m0(float value) {
  uint32_t magnitude = std::bit_cast<uint32_t>(value) & kMagnitudeMask;
  if (magnitude > kInfinityBits)
    return 0xFF;
  // The code 0 stands for 2^-127, which is subnormal in FP32.
  if (magnitude <= 0x400000)
    return 0;
  return std::min((magnitude + 0x7FFFFF) >> kF32MantissaBits, 0xFEU);
}

float decodeE8m0(uint8_t code) {
  return code == 0xFF ? std::numeric_limits<float>::quiet_NaN() : std::ldexp(1.0F, code - kF32Bias);
}

uint16_t encodeBf16(float value) {
  auto bits = std::bit_cast<uint32_t>(value);
  return (bits & kMagnitudeMask) > kInfinityBits ? 0x7FFF
                                                 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

uint8_t encodeBool(float value) { return value != 0; }

float decodeBf16(uint16_t code) { return std::bit_cast<float>(uint32_t(code) << 16); }

template <class Code, class Decode>
void decodeAll(const std::byte *source, float *result, int64_t count, Decode decode) {
  for (int64_t index = 0; index < count; ++index) {
    Code code;
    std::memcpy(&code, source + index * sizeof(Code), sizeof(Code));
    result[index] = float(decode(code));
  }
}

template <auto Encode>
void encodeAll(const float *source, std::byte *result, int64_t count) {
  for (int64_t index = 0; index < count; ++index) {
    auto code = Encode(source[index]);
    std::memcpy(result + index * sizeof(code), &code, sizeof(code));
  }
}

template <class T>
T keep(T value) {
  return value;
}

struct FormatInfo {
  const char *name;
  int64_t bytes;
};

constexpr std::array<FormatInfo, 11> kFormats = {{{"f32", 4},
                                                  {"f16", 2},
                                                  {"bf16", 2},
                                                  {"f8E4M3FN", 1},
                                                  {"f8E5M2", 1},
                                                  {"i32", 4},
                                                  {"i64", 8},
                                                  {"ui8", 1},
                                                  {"f8E8M0FNU", 1},
                                                  {"i1", 1},
                                                  {"f4E2M1FN", 1}}};

} // namespace

int64_t interpreter::getByteWidth(DataType type) { return kFormats[size_t(type)].bytes; }

const char *interpreter::getName(DataType type) { return kFormats[size_t(type)].name; }

void interpreter::widen(DataType type, const std::byte *source, float *result, int64_t count) {
  switch (type) {
  case DataType::F32:
    return decodeAll<float>(source, result, count, keep<float>);
  case DataType::F16:
    return decodeAll<uint16_t>(source, result, count, F16::getDecoder());
  case DataType::BF16:
    return decodeAll<uint16_t>(source, result, count, decodeBf16);
  case DataType::F8E4M3:
    return decodeAll<uint8_t>(source, result, count, E4M3::getDecoder());
  case DataType::F8E5M2:
    return decodeAll<uint8_t>(source, result, count, E5M2::getDecoder());
  case DataType::I32:
    return decodeAll<int32_t>(source, result, count, keep<int32_t>);
  case DataType::I64:
    return decodeAll<int64_t>(source, result, count, keep<int64_t>);
  case DataType::U8:
    return decodeAll<uint8_t>(source, result, count, keep<uint8_t>);
  case DataType::Bool:
    return decodeAll<uint8_t>(source, result, count, [](uint8_t byte) { return byte != 0; });
  case DataType::F8E8M0:
    return decodeAll<uint8_t>(source, result, count, decodeE8m0);
  case DataType::F4E2M1:
    return decodeAll<uint8_t>(source, result, count, E2M1::getDecoder());
  }
}

void interpreter::narrow(DataType type, const float *source, std::byte *result, int64_t count) {
  switch (type) {
  case DataType::F32:
    return encodeAll<keep<float>>(source, result, count);
  case DataType::F16:
    return encodeAll<F16::encode>(source, result, count);
  case DataType::BF16:
    return encodeAll<encodeBf16>(source, result, count);
  case DataType::F8E4M3:
    return encodeAll<E4M3::encode>(source, result, count);
  case DataType::F8E5M2:
    return encodeAll<E5M2::encode>(source, result, count);
  case DataType::F8E8M0:
    return encodeAll<encodeE8m0>(source, result, count);
  case DataType::F4E2M1:
    return encodeAll<E2M1::encode>(source, result, count);
  case DataType::Bool:
    return encodeAll<encodeBool>(source, result, count);
  case DataType::I32:
  case DataType::I64:
  case DataType::U8:
    llvm_unreachable("no op rounds to an integer");
  }
}
