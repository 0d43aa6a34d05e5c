// Attention for the types and sizes that nothing else takes, without tensor cores.
//
// A CTA is one warp, and owns one head of one token. It meets the tokens on the other side of the
// product, its partners, 32 at a time: each lane works out the weight of one partner, and then each
// lane sums some channels over all of them. No score is stored, and every sum has a fixed order.

#pragma once

#include "attention/scores.cuh"
#include "core/random.cuh"
#include "core/warp.cuh"

namespace te {
namespace attention {

constexpr int kLanes = kWarp;
// The channels that a warp sums at once. A wider head takes several sweeps over its partners.
constexpr int kSweep = 8 * kLanes;

// How many partners the step from `first` on has.
TE_DEVICE int count_partners(Range<i64> partners, i64 first) {
  return int(least<i64>(partners.end - first, kLanes));
}

// One head of consecutive tokens.
template <class T, i64 Pitch>
struct Rows {
  T *data;

  TE_DEVICE T *operator[](i64 token) const { return data + token * Pitch; }
  TE_DEVICE Rows from(i64 token) const { return {(*this)[token]}; }
};

template <i64 Pitch, class T>
TE_DEVICE Rows<T, Pitch> head_of(T *tensor, i64 first_token, i64 head, i64 size) {
  return {tensor + first_token * Pitch + head * size};
}

// This lane's share of a dot product that `Lanes` neighbours take together.
template <int Lanes, class T>
TE_DEVICE float partial_dot(const T *a, const T *b, i64 size) {
  float sum = 0.0f;
  TE_NO_UNROLL
  for (i64 channel = thread_index() % Lanes; channel < size; channel += Lanes)
    sum = fmaf(widen(a[channel]), widen(b[channel]), sum);
  return sum;
}

// Gives lane `n` the product of `own` and partner `n`. Teams of eight lanes share a partner, so
// that their loads are adjacent.
template <class T, class Partners>
TE_DEVICE float dot_each(const T *own, Partners partners, int count, i64 size) {
  constexpr int kTeam = 8;
  const int lane = thread_index();
  float result = 0.0f;
  TE_NO_UNROLL
  for (int turn = 0; turn < kTeam && turn < count; ++turn) {
    int partner = lane - lane % kTeam + turn;
    float sum =
        sum_lanes<kTeam>(partner < count ? partial_dot<kTeam>(own, partners[partner], size) : 0.0f);
    result = partner == lane ? sum : result;
  }
  return result;
}

// One sweep's channels of a head of `Size`, dealt out to the lanes in turn.
template <i64 Size>
struct Sums {
  static constexpr int kSlots = int((Size < kSweep ? Size : kSweep) + kLanes - 1) / kLanes;
  i64 first;
  float slots[kSlots] = {};

  TE_DEVICE explicit Sums(i64 sweep) : first(sweep + thread_index()) {}

  // Adds each partner, times the `weight` of its lane.
  template <class Partners>
  TE_DEVICE void add(float weight, Partners partners, int count) {
    TE_NO_UNROLL
    for (int partner = 0; partner < count; ++partner) {
      float factor = shuffle(weight, partner);
      TE_UNROLL
      for (int slot = 0; slot < kSlots; ++slot)
        if (i64 channel = first + slot * kLanes; channel < Size)
          slots[slot] = fmaf(factor, widen(partners[partner][channel]), slots[slot]);
    }
  }

  TE_DEVICE void multiply(float factor) {
    TE_UNROLL
    for (int slot = 0; slot < kSlots; ++slot)
      slots[slot] *= factor;
  }

  template <class T>
  TE_DEVICE void store(T *row) const {
    TE_UNROLL
    for (int slot = 0; slot < kSlots; ++slot)
      if (i64 channel = first + slot * kLanes; channel < Size)
        row[channel] = narrow<T>(slots[slot]);
  }
};

// What dropout multiplies a probability by. `row` counts queries as log_sum_exp does.
template <class Config>
TE_DEVICE float dropout_factor(const void *seed, i64 row, i64 key) {
  if constexpr (Config::kThreshold > 0)
    if (RandomBits(static_cast<const i64 *>(seed), 0).one(u32(row), u32(key)) < Config::kThreshold)
      return 0.0f;
  return Config::kKeptFactor;
}

// CTAs are numbered as the elements of a [batch, heads, length] tensor.
template <class Config>
struct Owner {
  i64 head, row;
  Sequence<Config> sequence;
  // Its place in its sequence.
  i64 token;

  TE_DEVICE Owner(u32 cta, u32 heads, const Sequences<Config> &sequences, const Side<Config> &side)
      : head(cta / u32(side.length) % heads),
        row(cta / u32(side.length) / heads * side.length + cta % u32(side.length)),
        sequence(sequences.at(side.sequence_of(row))), token(row - side.start(sequence.index)) {}
};

} // namespace attention

// Any buffer may stand in for an operand that the attention lacks. Operands may be views, with the
// pitches that `C` has, and results are dense.

template <class C, class Variations, class T, class... Captured>
TE_DEVICE void
generic_attention(u32 cta, const T *query, const T *key, const T *value, const void *query_offsets,
                  const void *key_offsets, const void *query_lengths, const void *key_lengths,
                  const void *seed, T *output, float *log_sum_exp, i64 batch, i64 query_length,
                  i64 key_length, i64 offset_count, const Captured *...captures) {
  using namespace attention;
  const int lane = thread_index();
  const Sequences<C> sequences(query_offsets, key_offsets, query_lengths, key_lengths, batch,
                               query_length, key_length, offset_count);
  const ScoreFunction<C, Variations, Captured...> modify(sequences, captures...);
  const auto [head, row, sequence, token] = Owner<C>(cta, C::kHeads, sequences, sequences.queries);
  const i64 kv_head = head / (C::kHeads / C::kKvHeads);
  const Range<i64> seen = sequence.keys_of(token, 1);
  const T *own = head_of<C::kQueryPitch>(query, row, head, C::kKeySize).data;
  const auto keys = head_of<C::kKeyPitch>(key, sequence.keys.first, kv_head, C::kKeySize);
  const auto values = head_of<C::kValuePitch>(value, sequence.keys.first, kv_head, C::kValueSize);

  TE_NO_UNROLL
  for (i64 sweep = 0; sweep < C::kValueSize; sweep += kSweep) {
    Sums<C::kValueSize> sums(sweep);
    float largest = kLowestScore, total = 0.0f;
    TE_NO_UNROLL
    for (i64 first = seen.begin; first < seen.end; first += kLanes) {
      int count = count_partners(seen, first);
      float score = dot_each(own, keys.from(first), count, C::kKeySize);
      score = lane < count
                  ? modify(score, sequence.index, sequence.shift(), int(head), token, first + lane)
                        .score
                  : minus_infinity();
      float raised = fmaxf(largest, max_lanes(score));
      float decay = expf(largest - raised), weight = expf(score - raised);
      largest = raised;
      total = fmaf(total, decay, weight);
      sums.multiply(decay);
      sums.add(weight * dropout_factor<C>(seed, cta, first + lane), values.from(first), count);
    }
    total = sum_lanes<kLanes>(total);
    if (total != 0)
      sums.multiply(1.0f / total);
    sums.store(head_of<C::kOutputPitch>(output, row, head, C::kValueSize).data);
    if (sweep == 0 && lane == 0)
      log_sum_exp[cta] = total != 0 ? largest + logf(total) : 0.0f;
  }
}

// Also leaves each query's product of `grad` and `output` in `deltas`, for generic_key_grads.
template <class C, class Variations, class T, class... Captured>
TE_DEVICE void generic_query_grad(u32 cta, const T *query, const T *key, const T *value,
                                  const void *query_offsets, const void *key_offsets,
                                  const void *query_lengths, const void *key_lengths,
                                  const void *seed, const T *grad, const T *output,
                                  const float *log_sum_exp, const float *log_sum_exp_grad,
                                  float *deltas, T *query_grad, i64 batch, i64 query_length,
                                  i64 key_length, i64 offset_count, const Captured *...captures) {
  using namespace attention;
  const int lane = thread_index();
  const Sequences<C> sequences(query_offsets, key_offsets, query_lengths, key_lengths, batch,
                               query_length, key_length, offset_count);
  const ScoreFunction<C, Variations, Captured...> modify(sequences, captures...);
  const auto [head, row, sequence, token] = Owner<C>(cta, C::kHeads, sequences, sequences.queries);
  const i64 kv_head = head / (C::kHeads / C::kKvHeads);
  const Range<i64> seen = sequence.keys_of(token, 1);
  const T *own = head_of<C::kQueryPitch>(query, row, head, C::kKeySize).data;
  const T *own_grad = head_of<C::kGradPitch>(grad, row, head, C::kValueSize).data;
  const T *own_output = head_of<C::kOutputPitch>(output, row, head, C::kValueSize).data;
  const auto keys = head_of<C::kKeyPitch>(key, sequence.keys.first, kv_head, C::kKeySize);
  const auto values = head_of<C::kValuePitch>(value, sequence.keys.first, kv_head, C::kValueSize);

  const float delta = sum_lanes<kLanes>(partial_dot<kLanes>(own_grad, own_output, C::kValueSize)) -
                      (C::kHasLogSumExpGrad ? log_sum_exp_grad[cta] : 0.0f);
  if (lane == 0)
    deltas[cta] = delta;

  TE_NO_UNROLL
  for (i64 sweep = 0; sweep < C::kKeySize; sweep += kSweep) {
    Sums<C::kKeySize> sums(sweep);
    TE_NO_UNROLL
    for (i64 first = seen.begin; first < seen.end; first += kLanes) {
      int count = count_partners(seen, first);
      const auto [score, derivative] =
          modify(dot_each(own, keys.from(first), count, C::kKeySize), sequence.index,
                 sequence.shift(), int(head), token, first + (lane < count ? lane : 0));
      float pull = dot_each(own_grad, values.from(first), count, C::kValueSize) *
                   dropout_factor<C>(seed, cta, first + lane);
      sums.add(expf(score - log_sum_exp[cta]) * (pull - delta) * derivative, keys.from(first),
               count);
    }
    sums.multiply(C::kScale);
    sums.store(head_of<i64(C::kHeads) * C::kKeySize>(query_grad, row, head, C::kKeySize).data);
  }
}

// A CTA owns a key and its value, and meets the queries of every head that shares them.
template <class C, class Variations, class T, class... Captured>
TE_DEVICE void
generic_key_grads(u32 cta, const T *query, const T *key, const T *value, const void *query_offsets,
                  const void *key_offsets, const void *query_lengths, const void *key_lengths,
                  const void *seed, const T *grad, const float *log_sum_exp, const float *deltas,
                  T *key_grad, T *value_grad, i64 batch, i64 query_length, i64 key_length,
                  i64 offset_count, const Captured *...captures) {
  using namespace attention;
  constexpr i64 kGroup = C::kHeads / C::kKvHeads;
  const int lane = thread_index();
  const Sequences<C> sequences(query_offsets, key_offsets, query_lengths, key_lengths, batch,
                               query_length, key_length, offset_count);
  const ScoreFunction<C, Variations, Captured...> modify(sequences, captures...);
  const auto [kv_head, row, sequence, token] =
      Owner<C>(cta, C::kKvHeads, sequences, sequences.keys);
  const Range<i64> seeing = sequence.queries_of(token, 1);
  const T *own_key = head_of<C::kKeyPitch>(key, row, kv_head, C::kKeySize).data;
  const T *own_value = head_of<C::kValuePitch>(value, row, kv_head, C::kValueSize).data;

  TE_NO_UNROLL
  for (i64 sweep = 0; sweep < C::kKeySize || sweep < C::kValueSize; sweep += kSweep) {
    Sums<C::kKeySize> key_sums(sweep);
    Sums<C::kValueSize> value_sums(sweep);
    TE_NO_UNROLL
    for (i64 head = kv_head * kGroup; head < (kv_head + 1) * kGroup; ++head) {
      const auto queries =
          head_of<C::kQueryPitch>(query, sequence.queries.first, head, C::kKeySize);
      const auto grads = head_of<C::kGradPitch>(grad, sequence.queries.first, head, C::kValueSize);
      TE_NO_UNROLL
      for (i64 first = seeing.begin; first < seeing.end; first += kLanes) {
        int count = count_partners(seeing, first);
        // Lanes without a partner read the first one's statistics, and their weights go unused.
        const i64 query = first + (lane < count ? lane : 0);
        const i64 partner = sequences.statistic(sequence, int(head), query);
        const auto [score, derivative] =
            modify(dot_each(own_key, queries.from(first), count, C::kKeySize), sequence.index,
                   sequence.shift(), int(head), query, token);
        float probability = expf(score - log_sum_exp[partner]);
        float factor = dropout_factor<C>(seed, partner, token);
        float pull = dot_each(own_value, grads.from(first), count, C::kValueSize) * factor;
        key_sums.add(probability * (pull - deltas[partner]) * derivative, queries.from(first),
                     count);
        value_sums.add(probability * factor, grads.from(first), count);
      }
    }
    key_sums.multiply(C::kScale);
    key_sums.store(
        head_of<i64(C::kKvHeads) * C::kKeySize>(key_grad, row, kv_head, C::kKeySize).data);
    value_sums.store(
        head_of<i64(C::kKvHeads) * C::kValueSize>(value_grad, row, kv_head, C::kValueSize).data);
  }
}

} // namespace te
