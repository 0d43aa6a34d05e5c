// Attention for the types and sizes that cuDNN refuses, without tensor cores.
//
// A CTA is one warp, and owns one head of one token. It meets the tokens on the other side of the
// product, its partners, 32 at a time: each lane works out the weight of one partner, and then each
// lane sums some channels over all of them. No score is stored, and every sum has a fixed order.

#pragma once

#include "core/random.cuh"
#include "core/warp.cuh"

namespace te {
namespace attention {

constexpr int kLanes = kWarp;
// The channels that a warp sums at once. A wider head takes several sweeps over its partners.
constexpr int kSweep = 8 * kLanes;

// Tokens from `begin` up to `end`.
struct Range {
  i64 begin, end;

  TE_DEVICE bool empty() const { return begin >= end; }
  TE_DEVICE int step_from(i64 first) const {
    return int(end - first < kLanes ? end - first : kLanes);
  }
};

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

// The lists that the routines below take as parameters, with names for their elements.
template <class>
struct Heads;
template <i64 Count, i64 KvCount, i64 KeySize, i64 ValueSize>
struct Heads<List<i64, Count, KvCount, KeySize, ValueSize>> {
  static constexpr i64 kCount = Count, kKvCount = KvCount, kGroup = Count / KvCount;
  static constexpr i64 kKeySize = KeySize, kValueSize = ValueSize;
};

// Of the operands, which may be views. Results are dense.
template <class>
struct Pitches;
template <i64 Query, i64 Key, i64 Value, i64 Output, i64 Grad>
struct Pitches<List<i64, Query, Key, Value, Output, Grad>> {
  static constexpr i64 kQuery = Query, kKey = Key, kValue = Value, kOutput = Output, kGrad = Grad;
};

// Which tokens of one sequence see each other.
template <class>
class Mask;
template <i64 Left, i64 Right, i64 BottomRight, i64 HasLengths>
class Mask<List<i64, Left, Right, BottomRight, HasLengths>> {
public:
  TE_DEVICE Mask(const void *query_lengths, const void *key_lengths, i64 sequence, i64 query_length,
                 i64 key_length)
      : queries(live(query_lengths, sequence, query_length)),
        keys(live(key_lengths, sequence, key_length)), shift(BottomRight ? keys - queries : 0) {}

  TE_DEVICE Range keys_of(i64 query) const {
    return around(query + shift, Left, Right, query < queries ? keys : 0);
  }
  TE_DEVICE Range queries_of(i64 key) const {
    return around(key - shift, Right, Left, key < keys ? queries : 0);
  }

private:
  static TE_DEVICE i64 live(const void *lengths, i64 sequence, i64 limit) {
    i64 length = HasLengths ? static_cast<const i32 *>(lengths)[sequence] : limit;
    return length < 0 ? 0 : length < limit ? length : limit;
  }

  // The reaches are compared before they are added, since they may be as large as an i64.
  static TE_DEVICE Range around(i64 centre, i64 before, i64 after, i64 limit) {
    return {before >= 0 && before < centre ? centre - before : 0,
            after >= 0 && after < limit - centre ? centre + after + 1 : limit};
  }

  i64 queries, keys, shift;
};

// What dropout multiplies a probability by. `row` counts queries as log_sum_exp does.
template <i64 Threshold, u32 KeptFactor>
TE_DEVICE float dropout_factor(const void *seed, i64 row, i64 key) {
  if constexpr (Threshold > 0)
    if (RandomBits(static_cast<const i64 *>(seed), 0).one(u32(row), u32(key)) < Threshold)
      return 0.0f;
  return from_bits(KeptFactor);
}

// CTAs are numbered as the elements of a [batch, heads, length] tensor.
struct Owner {
  i64 sequence, head, token;

  TE_DEVICE Owner(u32 cta, u32 heads, i64 length)
      : sequence(cta / u32(length) / heads), head(cta / u32(length) % heads),
        token(cta % u32(length)) {}
};

} // namespace attention

// te.clear_padding. A thread moves `Width` columns. `View` lists where the input's first element
// lies, and the elements from one row to the next.
template <int Threads, int Width, i64 Columns, class View, class T>
TE_DEVICE void clear_padding(u32 cta, const T *input, const i32 *lengths, T *result, i64 rows,
                             i64 length) {
  const i64 target = (i64(cta) * Threads + thread_index()) * Width;
  const i64 row = target / Columns;
  if (row >= rows)
    return;
  const bool is_token = row % length < lengths[row / length];
  const i64 offset = View::at(0) + row * View::at(1) + target % Columns;
  if constexpr (Width == 1)
    result[target] = is_token ? input[offset] : T{};
  else
    *reinterpret_cast<Vector<T> *>(result + target) =
        is_token ? *reinterpret_cast<const Vector<T> *>(input + offset) : Vector<T>{};
}

// In the routines below the lengths are read only if the mask has them, and the seed only if
// `Threshold` is positive. Otherwise any buffer may stand in their place.

template <class HeadList, class MaskList, class PitchList, u32 Scale, i64 Threshold, u32 KeptFactor,
          class T>
TE_DEVICE void attention_forward(u32 cta, const T *query, const T *key, const T *value,
                                 const void *query_lengths, const void *key_lengths,
                                 const void *seed, T *output, float *log_sum_exp, i64 query_length,
                                 i64 key_length) {
  using namespace attention;
  using H = Heads<HeadList>;
  using P = Pitches<PitchList>;
  const int lane = thread_index();
  const auto [sequence, head, token] = Owner(cta, H::kCount, query_length);
  const i64 row = sequence * query_length + token, first_key = sequence * key_length;
  const Range seen =
      Mask<MaskList>(query_lengths, key_lengths, sequence, query_length, key_length).keys_of(token);
  const T *own = head_of<P::kQuery>(query, row, head, H::kKeySize).data;
  const auto keys = head_of<P::kKey>(key, first_key, head / H::kGroup, H::kKeySize);
  const auto values = head_of<P::kValue>(value, first_key, head / H::kGroup, H::kValueSize);
  const float minus_infinity = from_bits(0xFF800000u);

  TE_NO_UNROLL
  for (i64 sweep = 0; sweep < H::kValueSize; sweep += kSweep) {
    Sums<H::kValueSize> sums(sweep);
    float largest = minus_infinity, total = 0.0f;
    TE_NO_UNROLL
    for (i64 first = seen.begin; first < seen.end; first += kLanes) {
      int count = seen.step_from(first);
      float score = dot_each(own, keys.from(first), count, H::kKeySize) * from_bits(Scale);
      score = lane < count ? score : minus_infinity;
      float raised = fmaxf(largest, max_lanes(score));
      float decay = expf(largest - raised), weight = expf(score - raised);
      largest = raised;
      total = fmaf(total, decay, weight);
      sums.multiply(decay);
      sums.add(weight * dropout_factor<Threshold, KeptFactor>(seed, cta, first + lane),
               values.from(first), count);
    }
    total = sum_lanes<kLanes>(total);
    if (!seen.empty())
      sums.multiply(1.0f / total);
    sums.store(head_of<P::kOutput>(output, row, head, H::kValueSize).data);
    if (sweep == 0 && lane == 0)
      log_sum_exp[cta] = seen.empty() ? 0.0f : largest + logf(total);
  }
}

// Also leaves each query's product of `grad` and `output` in `deltas`, for attention_key_grads.
template <class HeadList, class MaskList, class PitchList, u32 Scale, i64 Threshold, u32 KeptFactor,
          class T>
TE_DEVICE void attention_query_grad(u32 cta, const T *query, const T *key, const T *value,
                                    const void *query_lengths, const void *key_lengths,
                                    const void *seed, const T *grad, const T *output,
                                    const float *log_sum_exp, float *deltas, T *query_grad,
                                    i64 query_length, i64 key_length) {
  using namespace attention;
  using H = Heads<HeadList>;
  using P = Pitches<PitchList>;
  const int lane = thread_index();
  const auto [sequence, head, token] = Owner(cta, H::kCount, query_length);
  const i64 row = sequence * query_length + token, first_key = sequence * key_length;
  const Range seen =
      Mask<MaskList>(query_lengths, key_lengths, sequence, query_length, key_length).keys_of(token);
  const T *own = head_of<P::kQuery>(query, row, head, H::kKeySize).data;
  const T *own_grad = head_of<P::kGrad>(grad, row, head, H::kValueSize).data;
  const T *own_output = head_of<P::kOutput>(output, row, head, H::kValueSize).data;
  const auto keys = head_of<P::kKey>(key, first_key, head / H::kGroup, H::kKeySize);
  const auto values = head_of<P::kValue>(value, first_key, head / H::kGroup, H::kValueSize);

  const float delta = sum_lanes<kLanes>(partial_dot<kLanes>(own_grad, own_output, H::kValueSize));
  if (lane == 0)
    deltas[cta] = delta;

  TE_NO_UNROLL
  for (i64 sweep = 0; sweep < H::kKeySize; sweep += kSweep) {
    Sums<H::kKeySize> sums(sweep);
    TE_NO_UNROLL
    for (i64 first = seen.begin; first < seen.end; first += kLanes) {
      int count = seen.step_from(first);
      float score = dot_each(own, keys.from(first), count, H::kKeySize) * from_bits(Scale);
      float pull = dot_each(own_grad, values.from(first), count, H::kValueSize) *
                   dropout_factor<Threshold, KeptFactor>(seed, cta, first + lane);
      sums.add(expf(score - log_sum_exp[cta]) * (pull - delta), keys.from(first), count);
    }
    sums.multiply(from_bits(Scale));
    sums.store(head_of<H::kCount * H::kKeySize>(query_grad, row, head, H::kKeySize).data);
  }
}

// A CTA owns a key and its value, and meets the queries of every head that shares them.
template <class HeadList, class MaskList, class PitchList, u32 Scale, i64 Threshold, u32 KeptFactor,
          class T>
TE_DEVICE void attention_key_grads(u32 cta, const T *query, const T *key, const T *value,
                                   const void *query_lengths, const void *key_lengths,
                                   const void *seed, const T *grad, const float *log_sum_exp,
                                   const float *deltas, T *key_grad, T *value_grad,
                                   i64 query_length, i64 key_length) {
  using namespace attention;
  using H = Heads<HeadList>;
  using P = Pitches<PitchList>;
  const int lane = thread_index();
  const auto [sequence, kv_head, token] = Owner(cta, H::kKvCount, key_length);
  const i64 row = sequence * key_length + token, first_query = sequence * query_length;
  const Range seeing =
      Mask<MaskList>(query_lengths, key_lengths, sequence, query_length, key_length)
          .queries_of(token);
  const T *own_key = head_of<P::kKey>(key, row, kv_head, H::kKeySize).data;
  const T *own_value = head_of<P::kValue>(value, row, kv_head, H::kValueSize).data;

  TE_NO_UNROLL
  for (i64 sweep = 0; sweep < H::kKeySize || sweep < H::kValueSize; sweep += kSweep) {
    Sums<H::kKeySize> key_sums(sweep);
    Sums<H::kValueSize> value_sums(sweep);
    TE_NO_UNROLL
    for (i64 head = kv_head * H::kGroup; head < (kv_head + 1) * H::kGroup; ++head) {
      const auto queries = head_of<P::kQuery>(query, first_query, head, H::kKeySize);
      const auto grads = head_of<P::kGrad>(grad, first_query, head, H::kValueSize);
      TE_NO_UNROLL
      for (i64 first = seeing.begin; first < seeing.end; first += kLanes) {
        int count = seeing.step_from(first);
        // Lanes without a partner read the first one's statistics, and their weights go unused.
        i64 partner =
            (sequence * H::kCount + head) * query_length + first + (lane < count ? lane : 0);
        float score = dot_each(own_key, queries.from(first), count, H::kKeySize) * from_bits(Scale);
        float probability = expf(score - log_sum_exp[partner]);
        float factor = dropout_factor<Threshold, KeptFactor>(seed, partner, token);
        float pull = dot_each(own_value, grads.from(first), count, H::kValueSize) * factor;
        key_sums.add(probability * (pull - deltas[partner]), queries.from(first), count);
        value_sums.add(probability * factor, grads.from(first), count);
      }
    }
    key_sums.multiply(from_bits(Scale));
    key_sums.store(head_of<H::kKvCount * H::kKeySize>(key_grad, row, kv_head, H::kKeySize).data);
    value_sums.store(
        head_of<H::kKvCount * H::kValueSize>(value_grad, row, kv_head, H::kValueSize).data);
  }
}

} // namespace te
