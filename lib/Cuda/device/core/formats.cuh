// Element formats, and their conversions from and to FP32.

#pragma once

#include "core/platform.cuh"

namespace te {

struct bf16 {
  u16 bits;
};
struct f16 {
  u16 bits;
};

template <int Bits, int MantissaBits, int Bias, u32 LargestCode>
struct Minifloat {
  u8 bits;
  static constexpr int kMantissaBits = MantissaBits;
  static constexpr int kBias = Bias;
  static constexpr u32 kLargestCode = LargestCode;
  static constexpr u32 kSign = 1u << (Bits - 1);
};
using e4m3 = Minifloat<8, 3, 7, 0x7E>;
using e5m2 = Minifloat<8, 2, 15, 0x7B>;
// In memory each byte holds two, the first in its low half.
using e2m1 = Minifloat<4, 1, 1, 0x7>;

// Any byte but zero is true.
struct boolean {
  u8 bits;
};

// A power of two.
struct e8m0 {
  u8 bits;
};

template <class T>
constexpr int kBitsOf = 8 * int(sizeof(T));
template <>
constexpr int kBitsOf<e2m1> = 4;

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

// Values that a kernel receives as one template parameter.
template <class T, T... Values>
struct List {
  static constexpr int kSize = sizeof...(Values);
  static TE_DEVICE T at(int index) {
    int position = 0;
    T found{};
    ((found = position++ == index ? Values : found), ...);
    return found;
  }
};

TE_DEVICE float widen(float value) { return value; }
// Tiles hold integers as their bits.
TE_DEVICE float widen(i32 value) { return from_bits(u32(value)); }
TE_DEVICE float widen(boolean value) { return from_bits(value.bits != 0); }
TE_DEVICE float widen(bf16 value) { return from_bits(u32(value.bits) << 16); }
TE_DEVICE float widen_bf16_half(u32 pair, int half) {
  return from_bits(half ? pair & 0xFFFF0000u : pair << 16);
}
TE_DEVICE float widen(f16 value) { return unpack_f16(value.bits); }
TE_DEVICE float widen(e5m2 value) { return unpack_f16(u16(value.bits << 8)); }

TE_DEVICE float widen(e4m3 value) {
  u32 magnitude = value.bits & 0x7Fu;
  if (magnitude > e4m3::kLargestCode)
    return from_bits(0x7FFFFFFFu);
  // Read as FP16, the fields are right but for the bias, subnormals included.
  return unpack_f16(u16((value.bits & 0x80u) << 8 | magnitude << 7)) * 256.0f;
}

TE_DEVICE float widen(e2m1 value) {
  return unpack_f16(u16((value.bits & 0x8u) << 12 | (value.bits & 0x7u) << 9)) * 16384.0f;
}

// The smallest is an FP32 subnormal. The largest code is first infinity, and times zero a NaN.
TE_DEVICE float widen(e8m0 value) {
  const float power = from_bits(u32(value.bits) << 23);
  return fmaf(power, 0.0f, fmaxf(power, 0x1p-127f));
}

// te.global_scale.
TE_DEVICE float global_scale(float lhs_amax, float rhs_amax) {
  return lhs_amax * rhs_amax * (1 / (2688.0f * 2688.0f));
}

// One step to nearest even that saturates, for targets without the instruction.
template <class T>
TE_DEVICE u32 encode(float value) {
  constexpr int kDropped = 23 - T::kMantissaBits;
  constexpr u32 kSmallestNormal = u32(128 - T::kBias) << 23;
  u32 magnitude = to_bits(value) & 0x7FFFFFFFu;
  // Adding a number whose last place is the smallest subnormal makes the adder round to it.
  constexpr u32 kAligner = kSmallestNormal + (u32(kDropped) << 23);
  u32 subnormal = to_bits(from_bits(magnitude) + from_bits(kAligner)) - kAligner;
  u32 half = (1u << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1);
  u32 normal = (magnitude - kSmallestNormal + (1u << 23) + half) >> kDropped;
  u32 code = magnitude < kSmallestNormal ? subnormal : normal;
  code = code < T::kLargestCode ? code : T::kLargestCode;
  return magnitude > 0x7F800000u ? T::kSign - 1 : code | (to_bits(value) >> 31) * T::kSign;
}

// Two elements of a format of at most 16 bits, with `low` in the low bits.
template <class T>
TE_DEVICE u32 pack_pair(float low, float high) {
  if constexpr (is_same<T, bf16>)
    return pack_bf16(low, high);
  else if constexpr (is_same<T, f16>)
    return pack_f16(low, high);
  else if constexpr (is_same<T, boolean>)
    return to_bits(low) | to_bits(high) << 8;
#if TE_HAS_FP8_CONVERSION
  else if constexpr (is_same<T, e4m3>)
    return pack_e4m3(low, high);
  else if constexpr (is_same<T, e5m2>)
    return pack_e5m2(low, high);
#endif
#if TE_HAS_FP4_CONVERSION
  else if constexpr (is_same<T, e2m1>)
    return pack_e2m1(low, high);
#endif
  else
    return encode<T>(low) | encode<T>(high) << kBitsOf<T>;
}

// An E8M0 value must be exact.
template <class T>
TE_DEVICE T narrow(float value) {
  if constexpr (is_same<T, float>)
    return value;
  else if constexpr (is_same<T, i32>)
    return i32(to_bits(value));
  else if constexpr (is_same<T, e8m0>)
    return T{u8(to_bits(value) >> 23)};
  else
    return T{decltype(T::bits)(pack_pair<T>(value, 0.0f))};
}

constexpr int kVector = 8;

// The stages of a Hadamard transform that stay within one vector.
TE_DEVICE void hadamard_butterflies(float (&terms)[kVector]) {
  TE_UNROLL
  for (int distance = 1; distance < kVector; distance *= 2) {
    TE_UNROLL
    for (int element = 0; element < kVector; ++element) {
      if (element & distance)
        continue;
      float a = terms[element], b = terms[element + distance];
      terms[element] = a + b;
      terms[element + distance] = a - b;
    }
  }
}

// Eight consecutive elements, as they lie in memory.
template <class T>
struct alignas(kBitsOf<T> < 16 ? kBitsOf<T> : 16) Vector {
  static constexpr int kBits = kBitsOf<T>;
  static constexpr int kPerWord = 32 / kBits;
  u32 words[kVector / kPerWord];

  TE_DEVICE T element(int index) const {
    u32 bits = words[index / kPerWord] >> (index % kPerWord * kBits);
    if constexpr (is_same<T, float>)
      return from_bits(bits);
    else if constexpr (is_same<T, i32>)
      return i32(bits);
    else
      return T{decltype(T::bits)(bits & ((1u << kBits) - 1))};
  }

  // The element's bits must be zero beforehand.
  TE_DEVICE void insert(int index, T value) {
    if constexpr (is_same<T, float>)
      words[index] = to_bits(value);
    else if constexpr (is_same<T, i32>)
      words[index] = u32(value);
    else
      words[index / kPerWord] |= u32(value.bits) << (index % kPerWord * kBits);
  }

  TE_DEVICE float widened(int index) const {
    if constexpr (is_same<T, bf16>)
      return widen_bf16_half(words[index / 2], index % 2);
    // Codes become FP16 two at a time.
    else if constexpr (is_same<T, e5m2>)
      return widened_half(permute_bytes(words[index / 4], 0, index & 2 ? 0x3424 : 0x1404), index);
#if TE_HAS_FP8_CONVERSION
    else if constexpr (is_same<T, e4m3>)
      return widened_half(unpack_e4m3(u16(words[index / 4] >> (index & 2) * 8)), index);
#endif
    else
      return widen(element(index));
  }

  static TE_DEVICE float widened_half(u32 halves, int index) {
    return unpack_f16(u16(halves >> index % 2 * 16));
  }

  static TE_DEVICE Vector narrowed(const float (&values)[kVector]) {
    Vector vector;
    TE_UNROLL
    for (int word = 0; word < kVector / kPerWord; ++word) {
      const float *first = values + word * kPerWord;
      if constexpr (kPerWord == 1)
        vector.words[word] = to_bits(first[0]);
      else if constexpr (kPerWord == 2)
        vector.words[word] = pack_pair<T>(first[0], first[1]);
      else if constexpr (kPerWord == 8)
        vector.words[word] =
            pack_pair<T>(first[0], first[1]) | pack_pair<T>(first[2], first[3]) << 8 |
            pack_pair<T>(first[4], first[5]) << 16 | pack_pair<T>(first[6], first[7]) << 24;
      else
        vector.words[word] = join_halves(u16(pack_pair<T>(first[0], first[1])),
                                         u16(pack_pair<T>(first[2], first[3])));
    }
    return vector;
  }
};

// The byte or element of `buffer` that holds element `index`.
template <class T>
TE_DEVICE T *locate(T *buffer, i64 index) {
  return buffer + (is_same<const T, const e2m1> ? index >> 1 : index);
}

template <class T>
TE_DEVICE T element_at(const T *buffer, i64 index) {
  if constexpr (is_same<T, e2m1>)
    return T{u8(locate(buffer, index)->bits >> (index & 1) * 4 & 0xF)};
  else
    return buffer[index];
}

} // namespace te
