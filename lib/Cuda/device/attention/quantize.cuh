// The codes of a `quantized` te.attention, which defines their rounding. The backward pass makes
// them again, and gets what they stand for.

#pragma once

#include "attention/codes.cuh"

namespace te {
namespace attention {

// A CTA's tile of one head. The operand has `Heads` heads, and its rows are `Pitch` apart.
template <class Config, int Tokens, int Heads, i64 Pitch, bool Decodes>
class Quantizer {
  using T = typename Config::Element;
  static constexpr int kThreads = 256, kSize = Config::kKeySize;
  // So many lanes share a query or a key.
  static constexpr int kLanes = kSize / kVector, kTeams = kThreads / kLanes;
  // Keeps every scale positive.
  static constexpr float kLeastAmax = 0x1p-100f;

public:
  TE_DEVICE Quantizer(const Side<Config> &side, u32 cta, const T *operand, void *result)
      : slot(cta / Heads), head(cta % Heads), result(result) {
    const int sequence = side.template owner_of<Tokens>(slot);
    span = side.span(sequence);
    first = span.length - (slot - side.template first_slot<Tokens>(sequence) + 1) * Tokens;
    tokens = operand + span.first * Pitch + head * kSize;
  }

  TE_DEVICE void round_rows(bool centres) const {
    if (first + Tokens <= 0)
      return;
    const int column = thread_index() % kLanes * kVector;
    constexpr int kAhead = 4;
    static_assert(Tokens >= kAhead * kTeams);
    const int team = thread_index() / kLanes;
    Vector<T> ahead[kAhead];
    TE_UNROLL
    for (int step = 0; step < kAhead; ++step)
      ahead[step] = load(first + team + step * kTeams, column);
    float centre[kVector] = {};
    if (centres)
      find_centre(centre, column);
    TE_UNROLL
    for (int step = 0; step < Tokens / kTeams; ++step) {
      const int row = team + step * kTeams;
      const Vector<T> given = ahead[step % kAhead];
      if (step + kAhead < Tokens / kTeams)
        ahead[step % kAhead] = load(first + row + kAhead * kTeams, column);
      float values[kVector], amax = kLeastAmax;
      TE_UNROLL
      for (int index = 0; index < kVector; ++index)
        values[index] = centres ? given.widened(index) - centre[index] : given.widened(index);
      transform(values);
      TE_UNROLL
      for (int index = 0; index < kVector; ++index)
        amax = max_or_nan(amax, fabsf(values[index]));
      TE_UNROLL
      for (int mask = 1; mask < kLanes; mask *= 2)
        amax = max_or_nan(amax, shuffle_xor(amax, mask));

      // Adding this rounds to an integer, whose code is then the lowest byte.
      constexpr float kRounder = 0x1.8p23f;
      const float inverse = 127 / amax, scale = amax / 127;
      u64 codes = 0;
      TE_UNROLL
      for (int index = 0; index < kVector; ++index) {
        const float rounded = fmaf(values[index], inverse, kRounder);
        codes |= u64(to_bits(rounded) & 0xFFu) << 8 * index;
        values[index] = rounded - kRounder;
      }
      if constexpr (Decodes) {
        transform(values);
        store_decoded(first + row, column, values, scale);
      } else {
        u8 *tile = CodedRows<Tokens>::template locate<Heads>(static_cast<u8 *>(result), slot, head);
        *reinterpret_cast<u64 *>(tile + swizzle(row, column)) = codes;
        if (column == 0)
          reinterpret_cast<float *>(tile + CodedRows<Tokens>::kCodeBytes)[row] = scale;
      }
    }
  }

  // A lane has the four keys of one word of each row, and a warp has some of the columns.
  TE_DEVICE void round_values() const {
    constexpr int kWarps = kThreads / kWarp, kVectors = kSize / kWarps / kVector;
    if (first + Tokens <= 0)
      return;
    const int byte = 4 * lane_index(), column = thread_index() / kWarp * kVectors * kVector;
    Vector<T> given[kVectors][4];
    float amax = kLeastAmax;
    TE_UNROLL
    for (int part = 0; part < 4 * kVectors; ++part) {
      Vector<T> &own = given[part / 4][part % 4];
      own = load(first + key_in_byte(byte + part % 4), column + part / 4 * kVector);
      TE_UNROLL
      for (int index = 0; index < kVector; ++index)
        amax = fmaxf(amax, fabsf(own.widened(index)));
    }
    float *amaxes = reinterpret_cast<float *>(shared_memory());
    amax = max_lanes(amax);
    if (lane_index() == 0)
      amaxes[thread_index() / kWarp] = amax;
    sync_cta();
    amax = max_lanes<kWarps>(amaxes[lane_index() % kWarps]);
    const float scale = from_bits(to_bits(amax / 448) + 0x7FFFFFu & 0x7F800000u),
                inverse = 1 / scale;

    u8 *tile = CodedValues<kSize>::template locate<Heads>(static_cast<u8 *>(result), slot, head);
    TE_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      float decoded[4][kVector];
      TE_UNROLL
      for (int index = 0; index < kVector; ++index) {
        auto at = [&](int key) { return given[vector][key].widened(index) * inverse; };
        const u32 word = pack_pair<e4m3>(at(0), at(1)) | pack_pair<e4m3>(at(2), at(3)) << 16;
        TE_UNROLL
        for (int key = 0; key < 4; ++key)
          decoded[key][index] = Vector<e4m3>{word}.widened(key);
        if constexpr (!Decodes)
          *reinterpret_cast<u32 *>(tile + swizzle(column + vector * kVector + index, byte)) = word;
      }
      TE_UNROLL
      for (int key = 0; key < (Decodes ? 4 : 0); ++key)
        store_decoded(first + key_in_byte(byte + key), column + vector * kVector, decoded[key],
                      scale);
    }
    if (!Decodes && thread_index() < 4)
      reinterpret_cast<float *>(tile + CodedValues<kSize>::kCodeBytes)[thread_index()] = scale;
  }

private:
  // Without a branch, several loads are on their way at once.
  TE_DEVICE Vector<T> load(int token, int column) const {
    return *reinterpret_cast<const Vector<T> *>(tokens + most(token, 0) * Pitch + column);
  }

  TE_DEVICE void store_decoded(int token, int column, float (&codes)[kVector], float scale) const {
    TE_UNROLL
    for (int index = 0; index < kVector; ++index)
      codes[index] *= scale;
    if (token >= 0)
      *reinterpret_cast<Vector<T> *>(static_cast<T *>(result) +
                                     (i64(span.first + token) * Heads + head) * kSize + column) =
          Vector<T>::narrowed(codes);
  }

  // Every tile of the sequence finds the same one, which spares a kernel.
  TE_DEVICE void find_centre(float (&centre)[kVector], int column) const {
    constexpr int kSamples = 64;
    auto *sums = reinterpret_cast<float (*)[kSize]>(shared_memory());
    const int team = thread_index() / kLanes;
    TE_UNROLL
    for (int sample = 0; sample < kSamples; sample += kTeams) {
      const Vector<T> given = load(int(i64(sample + team) * span.length / kSamples), column);
      TE_UNROLL
      for (int index = 0; index < kVector; ++index)
        centre[index] += given.widened(index);
    }
    TE_UNROLL
    for (int index = 0; index < kVector; ++index)
      sums[team][column + index] = centre[index];
    sync_cta();
    if (thread_index() < kSize) {
      float sum = 0;
      TE_UNROLL
      for (int other = 0; other < kTeams; ++other)
        sum += sums[other][thread_index()];
      sums[0][thread_index()] = sum / kSamples;
    }
    sync_cta();
    TE_UNROLL
    for (int index = 0; index < kVector; ++index)
      centre[index] = sums[0][column + index];
  }

  // The Hadamard transform of the 64 columns of eight lanes. It is its own inverse.
  static TE_DEVICE void transform(float (&values)[kVector]) {
    hadamard_butterflies(values);
    TE_UNROLL
    for (int index = 0; index < kVector; ++index) {
      TE_UNROLL
      for (int mask = 1; mask < 8; mask *= 2)
        values[index] = fmaf(values[index], lane_index() & mask ? -1.0f : 1.0f,
                             shuffle_xor(values[index], mask));
      values[index] *= 0.125f;
    }
  }

  int slot, head, first;
  Span<int> span;
  const T *tokens;
  void *result;
};

} // namespace attention

// The first CTAs take the queries, the next the keys, and the last the values. If it `Decodes`, the
// results are dense tensors whose padding is left undefined.
template <class Config, bool Decodes, class T>
TE_DEVICE void quantize_attention(u32 cta, const T *query, const T *key, const T *value,
                                  const void *query_offsets, const void *key_offsets,
                                  const void *query_lengths, const void *key_lengths,
                                  void *query_result, void *key_result, void *value_result,
                                  i64 batch, i64 query_length, i64 key_length, i64 offset_count) {
  using namespace attention;
  using C = Config;
  const Sequences<C> sequences(query_offsets, key_offsets, query_lengths, key_lengths, batch,
                               query_length, key_length, offset_count);
  const u32 of_queries = sequences.queries.template count_slots<C::kTileQueries>() * C::kHeads;
  const u32 of_keys = sequences.keys.template count_slots<kCodedKeys>() * C::kKvHeads;
  if (cta < of_queries)
    Quantizer<C, C::kTileQueries, C::kHeads, C::kQueryPitch, Decodes>(
        sequences.queries, cta, query + C::kQueryStart, query_result)
        .round_rows(/*centres=*/false);
  else if ((cta -= of_queries) < of_keys)
    Quantizer<C, kCodedKeys, C::kKvHeads, C::kKeyPitch, Decodes>(sequences.keys, cta,
                                                                 key + C::kKeyStart, key_result)
        .round_rows(/*centres=*/true);
  else if ((cta -= of_keys) < of_keys)
    Quantizer<C, kCodedKeys, C::kKvHeads, C::kValuePitch, Decodes>(
        sequences.keys, cta, value + C::kValueStart, value_result)
        .round_values();
}

} // namespace te
