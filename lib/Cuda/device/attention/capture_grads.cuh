// The gradients of attention's captures.
//
// The kernel that owns a key leaves FP32 terms for it, which no other CTA touches. A second kernel
// sums those along the dimensions that the capture lacks. Both orders are fixed.

#pragma once

#include "attention/sequences.cuh"
#include "core/warp.cuh"

namespace te {
namespace attention {

// [batch, trained captures, heads, queries, keys]. Unless some trained capture varies along the
// queries, those are summed already and the dimension is 1.
template <class Config>
struct CaptureTerms {
  float *data;
  const Sequences<Config> &sequences;

  TE_DEVICE i64 queries() const { return Config::kTermsForQueries ? sequences.queries.length : 1; }

  TE_DEVICE float *at(i64 batch, int capture, i64 head, i64 query, i64 key) const {
    const i64 matrix = (batch * Config::kTrained + capture) * Config::kHeads + head;
    return data + (matrix * queries() + query) * sequences.keys.length + key;
  }

  // Packed sequences share the place of their rows.
  template <class Index>
  TE_DEVICE float &of(const Sequence<Config> &sequence, int capture, int head, Index query,
                      Index key) const {
    const Index length = sequences.keys.length, row = sequence.keys.first + key;
    const Index batch = Config::kPacked ? row / length : sequence.index;
    return *at(batch, capture, head, Config::kTermsForQueries ? query : 0, row - batch * length);
  }

  TE_DEVICE float *end() const { return at(sequences.keys.batch, 0, 0, 0, 0); }
};

} // namespace attention

// `Variation` has a bit for each dimension of trained capture number `Capture`. A thread sums an
// element if the keys are among those, and otherwise a warp does.
template <class Config, int Capture, int Variation, int Threads, class T>
TE_DEVICE void sum_capture_terms(u32 cta, const float *terms, T *grad, i64 batch, i64 query_length,
                                 i64 key_length, i64 offset_count) {
  using namespace attention;
  constexpr int kLanes = Variation & 8 ? 1 : kWarp;
  const Sequences<Config> sequences(nullptr, nullptr, nullptr, nullptr, batch, query_length,
                                    key_length, offset_count);
  const CaptureTerms<Config> all{const_cast<float *>(terms), sequences};
  const i64 element = (i64(cta) * Threads + thread_index()) / kLanes;
  const i64 sizes[] = {batch, Config::kHeads, all.queries(), key_length};
  Range<i64> ranges[4];
  i64 rest = element;
  TE_UNROLL
  for (int axis = 3; axis >= 0; --axis) {
    ranges[axis] = {0, sizes[axis]};
    if (Variation >> axis & 1) {
      ranges[axis] = {rest % sizes[axis], rest % sizes[axis] + 1};
      rest /= sizes[axis];
    }
  }
  if (rest > 0)
    return;
  const int lane = thread_index() % kLanes;
  float sum = 0;
  for (i64 outer = ranges[0].begin; outer < ranges[0].end; ++outer)
    for (i64 head = ranges[1].begin; head < ranges[1].end; ++head)
      for (i64 query = ranges[2].begin; query < ranges[2].end; ++query)
        for (i64 key = ranges[3].begin + lane; key < ranges[3].end; key += kLanes)
          sum += *all.at(outer, Capture, head, query, key);
  sum = sum_lanes<kLanes>(sum);
  if (lane == 0)
    grad[element] = narrow<T>(sum);
}

} // namespace te
