// The choice of experts, and the sums over the rows that a token was sent to.
//
// `View` lists where an operand's first element lies, and the elements from one row to the next.
// An index that is out of range is taken as the last one, so that no access leaves its tensor.

#pragma once

#include "core/formats.cuh"
#include "core/warp.cuh"

namespace te {
namespace routing {

// The warps of a CTA, each of which takes a row of its own.
constexpr int kWarps = 8;

TE_DEVICE int lane() { return thread_index() % kWarp; }
TE_DEVICE i64 row_of_warp(u32 cta) { return i64(cta) * kWarps + thread_index() / kWarp; }

template <class View, class T>
TE_DEVICE const T *row_at(const T *matrix, i64 row) {
  return matrix + View::at(0) + row * View::at(1);
}

TE_DEVICE u32 confine(i32 index, i64 count) {
  return u32(index) < count ? u32(index) : u32(count - 1);
}

// Grows with the logit, is largest for a NaN, and is never zero.
TE_DEVICE u32 rank_of(float logit) {
  const u32 bits = to_bits(logit + 0.0f);
  return logit != logit ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

// The weights of one token's experts. As logarithms, scores that are too small for FP32 can still
// be renormalized.
template <bool Sigmoid, bool Renormalize, int Experts, int Chosen, class T>
class Weights {
public:
  // A lane reads only the elements of `experts` whose index is its own, modulo 32.
  TE_DEVICE Weights(const T *logits, const i32 *experts) : logits(logits) {
    if constexpr (Renormalize || !Sigmoid) {
      constexpr int kTerms = Renormalize ? Chosen : Experts;
      auto term = [&](int index) {
        return log_score(Renormalize ? confine(experts[index], Experts) : index);
      };
      shift = from_bits(0xFF800000u);
      for (int index = lane(); index < kTerms; index += kWarp)
        shift = fmaxf(shift, term(index));
      shift = max_lanes(shift);
      total = 0;
      for (int index = lane(); index < kTerms; index += kWarp)
        total += expf(term(index) - shift);
      total = sum_lanes(total);
    }
  }

  TE_DEVICE float of(u32 expert) const { return expf(log_score(expert) - shift) / total; }

private:
  TE_DEVICE float log_score(u32 expert) const {
    const float logit = widen(logits[expert]);
    return Sigmoid ? fminf(logit, 0.0f) - log1pf(expf(-fabsf(logit))) : logit;
  }

  const T *logits;
  float shift = 0, total = 1;
};

// `Width` elements from `source` on: a whole vector, or one.
template <int Width, class T>
TE_DEVICE void read(const T *source, float (&values)[Width]) {
  if constexpr (Width == kVector) {
    const Vector<T> vector = *reinterpret_cast<const Vector<T> *>(source);
    TE_UNROLL
    for (int index = 0; index < Width; ++index)
      values[index] = vector.widened(index);
  } else {
    values[0] = widen(*source);
  }
}

// Calls `visit` with the index and the expert of each choice in this warp's run, one of 32, in
// order and with all lanes. Past the run's end the expert is `Experts`.
template <int Experts, class Visit>
TE_DEVICE void for_each_choice(const i32 *experts, i64 choices, Visit visit) {
  constexpr int kBatch = 8;
  const int warp = thread_index() / kWarp;
  const i64 run = (choices + kWarp * kWarp - 1) / (kWarp * kWarp) * kWarp;
  const i64 end = (warp + 1) * run < choices ? (warp + 1) * run : choices;
  TE_NO_UNROLL
  for (i64 first = warp * run; first < end; first += kBatch * kWarp) {
    u32 batch[kBatch];
    TE_UNROLL
    for (int step = 0; step < kBatch; ++step) {
      const i64 index = first + step * kWarp + lane();
      batch[step] = index < end ? confine(experts[index], Experts) : Experts;
    }
    TE_UNROLL
    for (int step = 0; step < kBatch; ++step)
      visit(first + step * kWarp + lane(), batch[step]);
  }
}

} // namespace routing

// te.route. Each round finds the best expert that comes after the last one chosen.
template <bool Sigmoid, bool Renormalize, int Experts, int Chosen, class View, class T, class W>
TE_DEVICE void route(u32 cta, const T *logits, W *weights, i32 *experts, i64 tokens) {
  using namespace routing;
  const i64 token = row_of_warp(cta);
  if (token >= tokens)
    return;
  logits = row_at<View>(logits, token);
  experts += token * Chosen;

  u64 last = ~u64(0);
  TE_NO_UNROLL
  for (int choice = 0; choice < Chosen; ++choice) {
    u64 best = 0;
    for (int expert = lane(); expert < Experts; expert += kWarp) {
      const u64 key = u64(rank_of(widen(logits[expert]))) << 32 | u32(Experts - expert);
      best = key < last && key > best ? key : best;
    }
    const u32 rank = warp_max(u32(best >> 32));
    last = u64(rank) << 32 | warp_max(best >> 32 == rank ? u32(best) : 0);
    if (lane() == choice % kWarp)
      experts[choice] = Experts - i32(u32(last));
  }

  const Weights<Sigmoid, Renormalize, Experts, Chosen, T> scores(logits, experts);
  for (int choice = lane(); choice < Chosen; choice += kWarp)
    weights[token * Chosen + choice] = narrow<W>(scores.of(experts[choice]));
}

// te.route_grad, by way of the gradient of the scores' logarithms.
template <bool Sigmoid, bool Renormalize, int Experts, int Chosen, class GradView, class View,
          class G, class T, class R>
TE_DEVICE void route_grad(u32 cta, const G *grad, const T *logits, const i32 *experts, R *result,
                          i64 tokens) {
  using namespace routing;
  const i64 token = row_of_warp(cta);
  if (token >= tokens)
    return;
  grad = row_at<GradView>(grad, token);
  logits = row_at<View>(logits, token);
  experts += token * Chosen;

  const Weights<Sigmoid, Renormalize, Experts, Chosen, T> scores(logits, experts);
  float total = 0;
  for (int choice = lane(); choice < Chosen; choice += kWarp)
    total += scores.of(confine(experts[choice], Experts)) * widen(grad[choice]);
  total = sum_lanes(total);

  for (int expert = lane(); expert < Experts; expert += kWarp) {
    float sum = 0;
    TE_NO_UNROLL
    for (int choice = 0; choice < Chosen; ++choice)
      if (confine(experts[choice], Experts) == expert)
        sum += scores.of(expert) * (widen(grad[choice]) - (Renormalize ? total : 0.0f));
    if constexpr (Sigmoid)
      sum /= 1.0f + expf(widen(logits[expert]));
    else if constexpr (!Renormalize)
      sum -= scores.of(expert) * total;
    result[token * Experts + expert] = narrow<R>(sum);
  }
}

// te.sort_by_expert. A CTA serves one expert, and each of its 32 warps a run of the choices. It
// counts them all for itself, which spares a second launch and any order between CTAs.
template <int Experts>
TE_DEVICE void sort_by_expert(u32 own, const i32 *experts, i32 *rows, i32 *sizes, i64 choices) {
  using namespace routing;
  const int warp = thread_index() / kWarp;
  u32 earlier = 0, equal = 0;
  for_each_choice<Experts>(experts, choices, [&](i64, u32 expert) {
    earlier += expert < own;
    equal += expert == own;
  });
  earlier = warp_sum(earlier);
  equal = warp_sum(equal);
  u32 *counts = reinterpret_cast<u32 *>(shared_memory());
  if (lane() == 0) {
    counts[warp] = earlier;
    counts[kWarp + warp] = equal;
  }
  sync_cta();
  equal = counts[kWarp + lane()];
  u32 next = warp_sum(counts[lane()] + (lane() < warp ? equal : 0));
  equal = warp_sum(equal);
  if (thread_index() == 0)
    sizes[own] = i32(equal);

  for_each_choice<Experts>(experts, choices, [&](i64 index, u32 expert) {
    const u32 matches = ballot(expert == own);
    if (expert == own)
      rows[index] = i32(next + count_bits(matches & ((1u << lane()) - 1)));
    next += count_bits(matches);
  });
}

// te.unpermute. A thread sums `Width` columns of one token. Without weights, `weights` is not read.
template <int Width, i64 Columns, int Chosen, bool Weighted, class View, class WeightView, class T,
          class W, class R>
TE_DEVICE void unpermute(u32 cta, const T *input, const i32 *rows, const W *weights, R *result,
                         i64 tokens) {
  using namespace routing;
  const i64 target = (row_of_warp(cta) * kWarp + lane()) * Width;
  const i64 token = target / Columns;
  if (token >= tokens)
    return;

  constexpr int kBatch = Chosen < 8 ? Chosen : 8;
  float sums[Width] = {};
  TE_NO_UNROLL
  for (int first = 0; first < Chosen; first += kBatch) {
    TE_UNROLL
    for (int choice = first; choice < first + kBatch; ++choice) {
      if (Chosen % kBatch != 0 && choice >= Chosen)
        break;
      const u32 row = confine(rows[token * Chosen + choice], tokens * Chosen);
      const float weight = Weighted ? widen(row_at<WeightView>(weights, token)[choice]) : 1.0f;
      float values[Width];
      read(row_at<View>(input, row) + target % Columns, values);
      TE_UNROLL
      for (int index = 0; index < Width; ++index)
        sums[index] = fmaf(values[index], weight, sums[index]);
    }
  }
  if constexpr (Width == kVector)
    *reinterpret_cast<Vector<R> *>(result + target) = Vector<R>::narrowed(sums);
  else
    result[target] = narrow<R>(sums[0]);
}

// te.permuted_dot. A warp takes one choice, `Width` columns to a lane at a time.
template <int Width, i64 Columns, int Chosen, class TokenView, class View, class A, class B,
          class R>
TE_DEVICE void permuted_dot(u32 cta, const A *tokens, const B *permuted, const i32 *rows, R *result,
                            i64 choices) {
  using namespace routing;
  const i64 choice = row_of_warp(cta);
  if (choice >= choices)
    return;
  tokens = row_at<TokenView>(tokens, choice / Chosen);
  permuted = row_at<View>(permuted, confine(rows[choice], choices));

  float sum = 0;
  for (i64 column = lane() * Width; column < Columns; column += kWarp * Width) {
    float a[Width], b[Width];
    read(tokens + column, a);
    read(permuted + column, b);
    TE_UNROLL
    for (int index = 0; index < Width; ++index)
      sum = fmaf(a[index], b[index], sum);
  }
  sum = sum_lanes(sum);
  if (lane() == 0)
    result[choice] = narrow<R>(sum);
}

} // namespace te
