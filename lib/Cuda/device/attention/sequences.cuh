// Where the sequences of an attention lie among the rows, and which of their tokens see each other.
//
// `Config` is a struct of the kernel. lib/Kernel/Attention/AttentionCalls.cpp lists its members.

#pragma once

#include "core/formats.cuh"

namespace te::attention {

constexpr float kLog2E = 1.44269504f;
// A running maximum starts finite, so that a row that has seen no key gets weights of zero, not
// NaN.
constexpr float kLowestScore = -0x1.fffffep127f;

template <class T>
TE_DEVICE T least(T a, T b) {
  return a < b ? a : b;
}

template <class T>
TE_DEVICE T most(T a, T b) {
  return a > b ? a : b;
}

TE_DEVICE float minus_infinity() { return from_bits(0xFF800000u); }

// Tokens of one sequence, from `begin` up to `end`.
template <class Index>
struct Range {
  Index begin, end;

  TE_DEVICE Index size() const { return most<Index>(end - begin, 0); }
  TE_DEVICE bool contains(Index token) const { return begin <= token && token < end; }
};

// The queries or the keys of a sequence: `length` tokens from row `first` on, and then padding up
// to `room` rows.
template <class Index>
struct Span {
  Index first, length, room;
};

// A query and a key of one head, by their places in their sequence.
template <class Index>
struct Pair {
  Index sequence, shift;
  int head;
  Index query, key;
};

template <class Config, class Index = typename Config::Index>
struct Sequence {
  Index index;
  Span<Index> queries, keys;

  TE_DEVICE Pair<Index> pair(int head, Index query, Index key) const {
    return {index, shift(), head, query, key};
  }

  // What any of the given tokens sees, or is seen by. They may lie outside the sequence.
  TE_DEVICE Range<Index> keys_of(Index first, Index count) const {
    return reach<Config::kLeft, Config::kRight>(first, count, shift(), queries.length, keys.length);
  }
  TE_DEVICE Range<Index> queries_of(Index first, Index count) const {
    return reach<Config::kRight, Config::kLeft>(first, count, -shift(), keys.length,
                                                queries.length);
  }

  // The key on the diagonal of query 0.
  TE_DEVICE Index shift() const { return Config::kBottomRight ? keys.length - queries.length : 0; }

private:
  template <Index Before, Index After>
  static TE_DEVICE Range<Index> reach(Index first, Index count, Index shift, Index own,
                                      Index others) {
    const Index begin = most<Index>(first, 0), end = least(first + count, own);
    if (begin >= end)
      return {0, 0};
    return {Before < 0 ? 0 : most<Index>(begin + shift - Before, 0),
            After < 0 ? others : least(end + shift + After, others)};
  }
};

// The queries or the keys of all sequences. The tensor has `batch` times `length` rows.
template <class Config, class Index = typename Config::Index>
struct Side {
  // Each is read only if the attention has it.
  const i32 *offsets, *lengths;
  Index batch, length, offset_count;

  // Packed sequences have one more, which is empty and has the rows after the last offset.
  TE_DEVICE Index count() const { return Config::kPacked ? offset_count + 1 : batch; }

  TE_DEVICE Index start(Index sequence) const {
    if constexpr (!Config::kPacked)
      return sequence * length;
    if (sequence == 0 || sequence > offset_count)
      return sequence == 0 ? 0 : batch * length;
    return least(most<Index>(offsets[sequence - 1], 0), batch * length);
  }

  TE_DEVICE Span<Index> span(Index sequence) const {
    const Index first = start(sequence);
    const Index room = Config::kPacked ? most<Index>(start(sequence + 1) - first, 0) : length;
    if (Config::kPacked && sequence == offset_count)
      return {first, 0, room};
    return {first, Config::kHasLengths ? least(most<Index>(lengths[sequence], 0), room) : room,
            room};
  }

  // Where the tiles of a sequence start, in a numbering that has room for those of each.
  template <int TileRows>
  TE_DEVICE Index first_slot(Index sequence) const {
    return start(sequence) / TileRows + sequence;
  }

  template <int TileRows>
  TE_DEVICE Index count_slots() const {
    return first_slot<TileRows>(count());
  }

  // The last sequence whose tiles start at `slot` or before it.
  template <int TileRows>
  TE_DEVICE Index owner_of(Index slot) const {
    Index low = 0;
    TE_NO_UNROLL
    for (Index high = count(); high - low > 1;) {
      const Index middle = low + (high - low) / 2;
      (first_slot<TileRows>(middle) <= slot ? low : high) = middle;
    }
    return low;
  }
};

template <class Config, class Index = typename Config::Index>
struct Sequences {
  Side<Config> queries, keys;

  TE_DEVICE Sequences(const void *query_offsets, const void *key_offsets, const void *query_lengths,
                      const void *key_lengths, i64 batch, i64 query_length, i64 key_length,
                      i64 offset_count)
      : queries{static_cast<const i32 *>(query_offsets), static_cast<const i32 *>(query_lengths),
                Index(batch), Index(query_length), Index(offset_count)},
        keys{static_cast<const i32 *>(key_offsets), static_cast<const i32 *>(key_lengths),
             Index(batch), Index(key_length), Index(offset_count)} {}

  TE_DEVICE Sequence<Config> at(Index index) const {
    return {index, queries.span(index), keys.span(index)};
  }

  // A query's place in log_sum_exp, which is also its row of random bits.
  TE_DEVICE i64 statistic(const Sequence<Config> &sequence, int head, Index query) const {
    const Index row = sequence.queries.first + query;
    const Index outer = Config::kPacked ? row / queries.length : sequence.index;
    return (i64(outer) * (Config::kHeads - 1) + head) * queries.length + row;
  }
};

} // namespace te::attention
