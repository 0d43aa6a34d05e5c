// Attention for the types and sizes that nothing else takes, on the tiles of generic_tiles.cuh. No
// score is stored, and every sum has a fixed order.
//
// Any buffer may stand in for an operand that the attention lacks. Operands may be views, with the
// pitches that `C` has, and results are dense.

#pragma once

#include "attention/capture_grads.cuh"
#include "attention/generic_tiles.cuh"
#include "attention/scores.cuh"
#include "core/random.cuh"

namespace te {
namespace attention::generic {

// The tile of a CTA, and what all three kernels do with its pairs.
template <class C, bool OwnsKeys, class Regions>
struct Owner {
  const Sequences<C> &sequences;
  const Regions &regions;
  const void *seed;
  Sequence<C> sequence;
  int head;
  // Its first token. It may lie beyond the sequence's room.
  i64 first;

  TE_DEVICE Owner(u32 cta, const Sequences<C> &sequences, const Regions &regions, const void *seed)
      : sequences(sequences), regions(regions), seed(seed) {
    constexpr u32 kHeads = OwnsKeys ? C::kKvHeads : C::kHeads;
    const Side<C> &side = OwnsKeys ? sequences.keys : sequences.queries;
    // Under a causal mask the last queries have the most work.
    const i64 slots = side.template count_slots<kTile>(), index = cta / kHeads;
    const i64 slot = OwnsKeys || index >= slots ? index : slots - 1 - index;
    sequence = sequences.at(side.template owner_of<kTile>(slot));
    head = int(cta % kHeads);
    first = (slot - side.template first_slot<kTile>(sequence.index)) * kTile;
  }

  TE_DEVICE Range<i64> partners_of(i64 token, i64 count) const {
    return OwnsKeys ? sequence.queries_of(token, count) : sequence.keys_of(token, count);
  }

  // One of a thread's pairs with the tile of partners from `partner` on. Tokens past the end stand
  // in for the last, whose captures and statistics can be read.
  TE_DEVICE Pair<i64> pair(int query_head, i64 partner, int row, int column) const {
    const i64 own = first + first_row() + row, other = partner + first_column() + column;
    return sequence.pair(query_head, least(OwnsKeys ? other : own, sequence.queries.length - 1),
                         least(OwnsKeys ? own : other, sequence.keys.length - 1));
  }

  // Calls `visit(partner, seen)` for each tile of partners that is not wholly hidden. `seen` has a
  // bit for each of the thread's pairs.
  template <class Visit>
  TE_DEVICE void for_each_tile(int query_head, Visit visit) const {
    const Range<i64> partners = partners_of(first, kTile);
    TE_NO_UNROLL
    for (i64 partner = partners.begin; partner < partners.end; partner += kTile) {
      u32 seen = 0;
      for_each_pair([&](int row, int column) {
        seen |= u32(partners_of(first + first_row() + row, 1)
                        .contains(partner + first_column() + column) &&
                    regions.sees(pair(query_head, partner, row, column)))
                << (4 * row + column);
      });
      if (!C::kMasks || any_in_cta(seen != 0))
        visit(partner, seen);
    }
  }

  TE_DEVICE i64 statistic(const Pair<i64> &pair) const {
    return sequences.statistic(sequence, pair.head, pair.query);
  }

  // What dropout multiplies a probability by.
  TE_DEVICE float dropout_factor(const Pair<i64> &pair) const {
    if constexpr (C::kThreshold > 0)
      if (RandomBits(static_cast<const i64 *>(seed), 0).one(u32(statistic(pair)), u32(pair.key)) <
          C::kThreshold)
        return 0.0f;
    return C::kKeptFactor;
  }

  template <i64 Size, i64 Pitch, class T>
  TE_DEVICE auto queries(const T *tensor, int query_head, i64 from) const {
    return Tokens<T, Size, Pitch>(tensor, sequence.queries, query_head, from,
                                  OwnsKeys ? partners_of(first, kTile).end
                                           : sequence.queries.length);
  }

  template <i64 Size, i64 Pitch, class T>
  TE_DEVICE auto keys(const T *tensor, i64 from) const {
    return Tokens<T, Size, Pitch>(tensor, sequence.keys,
                                  OwnsKeys ? head : head / (C::kHeads / C::kKvHeads), from,
                                  OwnsKeys ? sequence.keys.length : partners_of(first, kTile).end);
  }

  // Turns the products of queries and keys into the probabilities after dropout, and `pulls`, which
  // are their gradients, into those of the scores. `take_terms` gets those of the captures.
  template <class Delta, class TakeTerms>
  TE_DEVICE void differentiate(int query_head, i64 partner, u32 seen, const float *log_sum_exp,
                               Delta delta, Product &scores, Product &pulls,
                               TakeTerms take_terms) const {
    for_each_pair([&](int row, int column) {
      float &score = scores[row][column], &pull = pulls[row][column];
      if (!(seen >> (4 * row + column) & 1)) {
        score = pull = 0;
        return;
      }
      const Pair<i64> own = pair(query_head, partner, row, column);
      const auto modified = regions.modify(score, own);
      const float probability = expf(modified.score - log_sum_exp[statistic(own)]);
      const float factor = dropout_factor(own);
      const float grad = probability * (pull * factor - delta(row, statistic(own)));
      score = probability * factor;
      pull = grad * modified.derivative;
      take_terms(row, own, grad, modified.by_capture);
    });
  }
};

} // namespace attention::generic

template <class C, class Variations, class T, class... Captured>
TE_DEVICE void
generic_attention(u32 cta, const T *query, const T *key, const T *value, const void *query_offsets,
                  const void *key_offsets, const void *query_lengths, const void *key_lengths,
                  const void *seed, T *output, float *log_sum_exp, i64 batch, i64 query_length,
                  i64 key_length, i64 offset_count, const Captured *...captures) {
  using namespace attention;
  using namespace generic;
  const Sequences<C> sequences(query_offsets, key_offsets, query_lengths, key_lengths, batch,
                               query_length, key_length, offset_count);
  const Regions<C, Variations, Captured...> regions(sequences, captures...);
  const Owner<C, false, decltype(regions)> owner(cta, sequences, regions, seed);
  const Span<i64> &span = owner.sequence.queries;
  const int head = owner.head;

  TE_NO_UNROLL
  for (i64 sweep = 0; sweep < C::kValueSize && owner.first < span.room; sweep += kSweep) {
    Sums<C::kValueSize> sums(sweep);
    float largest[4] = {kLowestScore, kLowestScore, kLowestScore, kLowestScore}, totals[4] = {};
    owner.for_each_tile(head, [&](i64 partner, u32 seen) {
      Product scores;
      take_dots(scores,
                owner.template queries<C::kKeySize, C::kQueryPitch>(query, head, owner.first),
                owner.template keys<C::kKeySize, C::kKeyPitch>(key, partner));
      TE_UNROLL
      for (int row = 0; row < 4; ++row) {
        float raised = largest[row];
        TE_UNROLL
        for (int column = 0; column < 4; ++column) {
          float &score = scores[row][column];
          score = seen >> (4 * row + column) & 1
                      ? regions.modify(score, owner.pair(head, partner, row, column)).score
                      : minus_infinity();
          raised = fmaxf(raised, score);
        }
        raised = max_lanes<kSide>(raised);
        const float decay = expf(largest[row] - raised);
        largest[row] = raised;
        totals[row] *= decay;
        sums.multiply(row, decay);
        TE_UNROLL
        for (int column = 0; column < 4; ++column) {
          const float weight = expf(scores[row][column] - raised);
          totals[row] += weight;
          scores[row][column] =
              weight * owner.dropout_factor(owner.pair(head, partner, row, column));
        }
      }
      sums.add(scores, owner.template keys<C::kValueSize, C::kValuePitch>(value, partner));
    });
    TE_UNROLL
    for (int row = 0; row < 4; ++row) {
      const i64 token = owner.first + first_row() + row;
      const float total = sum_lanes<kSide>(totals[row]);
      sums.multiply(row, total != 0 ? 1.0f / total : 0.0f);
      if (sweep == 0 && first_column() == 0 && token < span.room)
        log_sum_exp[sequences.statistic(owner.sequence, head, token)] =
            total != 0 ? largest[row] + logf(total) : 0.0f;
    }
    sums.template store<C::kHeads>(output, span, head, owner.first, 1.0f);
  }
}

// `scratch` has the terms of the captures' gradients, and then a delta for each query, which this
// leaves for generic_key_grads.
template <class C, class Variations, class T, class... Captured>
TE_DEVICE void generic_query_grad(u32 cta, const T *query, const T *key, const T *value,
                                  const void *query_offsets, const void *key_offsets,
                                  const void *query_lengths, const void *key_lengths,
                                  const void *seed, const T *grad, const T *output,
                                  const float *log_sum_exp, const float *log_sum_exp_grad,
                                  float *scratch, T *query_grad, i64 batch, i64 query_length,
                                  i64 key_length, i64 offset_count, const Captured *...captures) {
  using namespace attention;
  using namespace generic;
  const Sequences<C> sequences(query_offsets, key_offsets, query_lengths, key_lengths, batch,
                               query_length, key_length, offset_count);
  const Regions<C, Variations, Captured...> regions(sequences, captures...);
  const Owner<C, false, decltype(regions)> owner(cta, sequences, regions, seed);
  const Span<i64> &span = owner.sequence.queries;
  const int head = owner.head;
  if (owner.first >= span.room)
    return;
  const auto queries =
      owner.template queries<C::kKeySize, C::kQueryPitch>(query, head, owner.first);
  const auto grads = owner.template queries<C::kValueSize, C::kGradPitch>(grad, head, owner.first);
  const auto outputs =
      owner.template queries<C::kValueSize, C::kOutputPitch>(output, head, owner.first);

  float deltas[4];
  TE_UNROLL
  for (int row = 0; row < 4; ++row) {
    const int token = first_row() + row;
    float sum = 0;
    TE_NO_UNROLL
    for (i64 channel = thread_index() % kSide; channel < C::kValueSize; channel += kSide)
      sum = fmaf(grads.at(token, channel), outputs.at(token, channel), sum);
    deltas[row] = sum_lanes<kSide>(sum);
    if (token < queries.count) {
      const i64 place = sequences.statistic(owner.sequence, head, owner.first + token);
      deltas[row] -= C::kHasLogSumExpGrad ? log_sum_exp_grad[place] : 0.0f;
      if (first_column() == 0)
        CaptureTerms<C>{scratch, sequences}.end()[place] = deltas[row];
    }
  }

  TE_NO_UNROLL
  for (i64 sweep = 0; sweep < C::kKeySize; sweep += kSweep) {
    Sums<C::kKeySize> sums(sweep);
    owner.for_each_tile(head, [&](i64 partner, u32 seen) {
      const auto keys = owner.template keys<C::kKeySize, C::kKeyPitch>(key, partner);
      Product scores, pulls;
      take_dots(scores, queries, keys);
      take_dots(pulls, grads, owner.template keys<C::kValueSize, C::kValuePitch>(value, partner));
      owner.differentiate(
          head, partner, seen, log_sum_exp, [&](int row, i64) { return deltas[row]; }, scores,
          pulls, [](int, const Pair<i64> &, float, const float *) {});
      sums.add(pulls, keys);
    });
    sums.template store<C::kHeads>(query_grad, span, head, owner.first, C::kScale);
  }
}

// A CTA owns keys and their values, and meets the queries of every head that shares them.
template <class C, class Variations, class T, class... Captured>
TE_DEVICE void
generic_key_grads(u32 cta, const T *query, const T *key, const T *value, const void *query_offsets,
                  const void *key_offsets, const void *query_lengths, const void *key_lengths,
                  const void *seed, const T *grad, const float *log_sum_exp, float *scratch,
                  T *key_grad, T *value_grad, i64 batch, i64 query_length, i64 key_length,
                  i64 offset_count, const Captured *...captures) {
  using namespace attention;
  using namespace generic;
  constexpr int kGroup = C::kHeads / C::kKvHeads;
  const Sequences<C> sequences(query_offsets, key_offsets, query_lengths, key_lengths, batch,
                               query_length, key_length, offset_count);
  const Regions<C, Variations, Captured...> regions(sequences, captures...);
  const Owner<C, true, decltype(regions)> owner(cta, sequences, regions, seed);
  const Span<i64> &span = owner.sequence.keys;
  if (owner.first >= span.room)
    return;
  const CaptureTerms<C> terms{scratch, sequences};
  const auto keys = owner.template keys<C::kKeySize, C::kKeyPitch>(key, owner.first);
  const auto values = owner.template keys<C::kValueSize, C::kValuePitch>(value, owner.first);

  // Hidden pairs leave no terms. The first product's barriers order this before the others.
  const i64 own_key = owner.first + thread_index() % kTile;
  for (int line = 0; line < C::kTrained * kGroup && own_key < span.room; ++line)
    for (i64 token = thread_index() / kTile; token < terms.queries(); token += kThreads / kTile)
      terms.of(owner.sequence, line / kGroup, owner.head * kGroup + line % kGroup, token, own_key) =
          0;

  TE_NO_UNROLL
  for (i64 sweep = 0; sweep < C::kKeySize || sweep < C::kValueSize; sweep += kSweep) {
    Sums<C::kKeySize> key_sums(sweep);
    Sums<C::kValueSize> value_sums(sweep);
    TE_NO_UNROLL
    for (int head = owner.head * kGroup; head < (owner.head + 1) * kGroup; ++head) {
      owner.for_each_tile(head, [&](i64 partner, u32 seen) {
        const auto queries =
            owner.template queries<C::kKeySize, C::kQueryPitch>(query, head, partner);
        const auto grads =
            owner.template queries<C::kValueSize, C::kGradPitch>(grad, head, partner);
        Product scores, pulls;
        take_dots(scores, keys, queries);
        take_dots(pulls, values, grads);
        float totals[C::kTrained + 1][4] = {};
        owner.differentiate(
            head, partner, seen, log_sum_exp, [&](int, i64 place) { return terms.end()[place]; },
            scores, pulls,
            [&](int row, const Pair<i64> &pair, float score_grad, const float *by) {
              TE_UNROLL
              for (int capture = 0; capture < C::kTrained; ++capture) {
                if constexpr (C::kTermsForQueries)
                  terms.of(owner.sequence, capture, head, pair.query, pair.key) =
                      score_grad * by[capture];
                else
                  totals[capture][row] += score_grad * by[capture];
              }
            });
        TE_UNROLL
        for (int index = 0; index < (C::kTermsForQueries ? 0 : 4 * C::kTrained); ++index) {
          const float total = sum_lanes<kSide>(totals[index / 4][index % 4]);
          const int token = first_row() + index % 4;
          if (sweep == 0 && first_column() == 0 && token < keys.count)
            terms.of(owner.sequence, index / 4, head, i64(0), owner.first + token) += total;
        }
        key_sums.add(pulls, queries);
        value_sums.add(scores, grads);
      });
    }
    key_sums.template store<C::kKvHeads>(key_grad, span, owner.head, owner.first, C::kScale);
    value_sums.template store<C::kKvHeads>(value_grad, span, owner.head, owner.first, 1.0f);
  }
}

} // namespace te
