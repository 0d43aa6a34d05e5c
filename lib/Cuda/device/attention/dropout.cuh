// Which probabilities of a tile dropout keeps. One draw serves eight keys, which lie in several
// threads, so the lanes of a warp share out the draws and trade the bits.

#pragma once

#include "attention/operands.cuh"
#include "core/random.cuh"

namespace te::attention {

// A bit for each of `Count` keys of a query. `first` may be negative.
template <u32 Threshold, int Count>
TE_DEVICE u64 draw_keys(const RandomBits &random, u32 query, int first) {
  u64 kept = 0;
  TE_NO_UNROLL
  for (int place = -(first & 7); place < Count; place += 8) {
    const Vector<bf16> bits = random.eight(query, u32(first + place) / 8);
    u64 eight = 0;
    TE_UNROLL
    for (int key = 0; key < 8; ++key)
      eight |= u32((bits.words[key / 2] >> key % 2 * 16 & 0xFFFFu) >= Threshold) << key;
    kept |= place < 0 ? eight >> -place : eight << place;
  }
  return Count < 64 ? kept & ((1ull << Count % 64) - 1) : kept;
}

// A bit for each element that a thread has of a product of queries by `Keys` keys. `random_row`
// gives the random row of one of the warpgroup's queries.
template <u32 Threshold, int Keys, class RandomRow>
TE_DEVICE u64 draw_for_queries(const RandomBits &random, int first_key, RandomRow random_row) {
  constexpr int kHalf = Keys / 2;
  const int lane = lane_index();
  const u64 drawn = draw_keys<Threshold, kHalf>(random, random_row(own_row() + lane % 2 * 8),
                                                first_key + lane / 2 % 2 * kHalf);
  u64 kept = 0;
  TE_UNROLL
  for (int key = 0; key < Keys; key += 32) {
    TE_UNROLL
    for (int row = 0; row < 2; ++row) {
      const u32 word =
          shuffle_bits(u32(drawn >> key % kHalf), lane / 4 * 4 + key / kHalf * 2 + row) >>
          own_column();
      TE_UNROLL
      for (int eight = 0; eight < 4; ++eight)
        kept |= u64(word >> 8 * eight & 3) << (key / 2 + 4 * eight + 2 * row);
    }
  }
  return kept;
}

// The same for a product of keys by `Queries` queries. `first_key` is that of the warpgroup.
template <u32 Threshold, int Queries, class RandomRow>
TE_DEVICE u64 draw_for_keys(const RandomBits &random, int first_key, RandomRow random_row) {
  const int lane = lane_index();
  first_key += own_row() - lane / 4;
  u64 kept = 0;
  // Unrolled, it would hold the words of all shuffles until the bits are used.
  TE_NO_UNROLL
  for (int query = 0; query < Queries; query += kWarp) {
    const u32 drawn = u32(draw_keys<Threshold, 16>(random, random_row(query + lane), first_key));
    u32 own = 0;
    TE_UNROLL
    for (int index = 0; index < 8; ++index) {
      const u32 word = shuffle_bits(drawn, index / 2 * 8 + own_column() + index % 2) >> lane / 4;
      own |= ((word & 1) | (word >> 6 & 4)) << (index / 2 * 4 + index % 2);
    }
    kept |= u64(own) << query / 2;
  }
  return kept;
}

} // namespace te::attention
