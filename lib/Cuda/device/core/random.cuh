// The counter-based random bits that te.dropout defines.

#pragma once

#include "core/formats.cuh"

namespace te {

class RandomBits {
public:
  // `seed` points to a seed and an offset.
  TE_DEVICE RandomBits(const i64 *seed, u64 stream)
      : key(u64(seed[0]) + stream * 0x9E3779B97F4A7C15ull), offset(u64(seed[1])) {}

  // Philox4x32-10: sixteen bits for each of the eight columns from `8 * vector` on.
  TE_DEVICE Vector<bf16> eight(u32 row, u32 vector) const {
    u32 a = vector, b = row, c = u32(offset), d = u32(offset >> 32);
    TE_UNROLL
    for (u32 round = 0; round < 10; ++round) {
      u64 first = u64(a) * 0xD2511F53u, second = u64(c) * 0xCD9E8D57u;
      a = u32(second >> 32) ^ b ^ (u32(key) + round * 0x9E3779B9u);
      c = u32(first >> 32) ^ d ^ (u32(key >> 32) + round * 0xBB67AE85u);
      b = u32(second);
      d = u32(first);
    }
    return {{a, b, c, d}};
  }

  // The sixteen bits of one element.
  TE_DEVICE u32 one(u32 row, u32 column) const {
    const auto [a, b, c, d] = eight(row, column / kVector).words;
    u32 word = column & 4 ? (column & 2 ? d : c) : (column & 2 ? b : a);
    return column & 1 ? word >> 16 : word & 0xFFFFu;
  }

private:
  u64 key, offset;
};

} // namespace te
