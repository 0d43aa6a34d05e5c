// Element formats, and their conversions from and to FP32.

#pragma once

#include "platform.cuh"

namespace te {

struct bf16 {
  u16 bits;
};
struct f16 {
  u16 bits;
};

template <int MantissaBits, int Bias, u32 LargestCode>
struct Fp8 {
  u8 bits;
  static constexpr int kMantissaBits = MantissaBits;
  static constexpr int kBias = Bias;
  static constexpr u32 kLargestCode = LargestCode;
};
using e4m3 = Fp8<3, 7, 0x7E>;
using e5m2 = Fp8<2, 15, 0x7B>;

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
TE_DEVICE float widen(i32 value) { return float(value); }
TE_DEVICE float widen(bf16 value) { return from_bits(u32(value.bits) << 16); }
TE_DEVICE float widen(f16 value) { return unpack_f16(value.bits); }
TE_DEVICE float widen(e5m2 value) { return unpack_f16(u16(value.bits << 8)); }

TE_DEVICE float widen(e4m3 value) {
  u32 magnitude = value.bits & 0x7Fu;
  if (magnitude > e4m3::kLargestCode)
    return from_bits(0x7FFFFFFFu);
  // Read as FP16, the fields are right but for the bias, subnormals included.
  return unpack_f16(u16((value.bits & 0x80u) << 8 | magnitude << 7)) * 256.0f;
}

// One step to nearest even that saturates, for targets without the instruction.
template <class T>
TE_DEVICE u32 encode_fp8(float value) {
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
  return magnitude > 0x7F800000u ? 0x7Fu : code | (to_bits(value) >> 24 & 0x80u);
}

// Two elements of a format of one or two bytes, with `low` in the low bits.
template <class T>
TE_DEVICE u32 pack_pair(float low, float high) {
  if constexpr (is_same<T, bf16>)
    return pack_bf16(low, high);
  else if constexpr (is_same<T, f16>)
    return pack_f16(low, high);
#if TE_HAS_FP8_CONVERSION
  else if constexpr (is_same<T, e4m3>)
    return pack_e4m3(low, high);
  else
    return pack_e5m2(low, high);
#else
  else
    return encode_fp8<T>(low) | encode_fp8<T>(high) << 8;
#endif
}

template <class T>
TE_DEVICE T narrow(float value) {
  if constexpr (is_same<T, float>)
    return value;
  else
    return T{decltype(T::bits)(pack_pair<T>(value, 0.0f))};
}

constexpr int kVector = 8;

// Eight consecutive elements, as they lie in memory.
template <class T>
struct alignas(sizeof(T) == 1 ? 8 : 16) Vector {
  static constexpr int kPerWord = 4 / int(sizeof(T));
  static constexpr int kBits = 8 * int(sizeof(T));
  u32 words[kVector / kPerWord];

  TE_DEVICE T element(int index) const {
    u32 bits = words[index / kPerWord] >> (index % kPerWord * kBits);
    if constexpr (is_same<T, float>)
      return from_bits(bits);
    else if constexpr (is_same<T, i32>)
      return i32(bits);
    else
      return T{decltype(T::bits)(bits)};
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
      return from_bits(index % 2 ? words[index / 2] & 0xFFFF0000u : words[index / 2] << 16);
    else
      return widen(element(index));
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
      else
        vector.words[word] = join_halves(u16(pack_pair<T>(first[0], first[1])),
                                         u16(pack_pair<T>(first[2], first[3])));
    }
    return vector;
  }
};

} // namespace te
