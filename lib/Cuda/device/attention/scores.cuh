// The region of a te.attention that changes its scores, and the tensors that it reads.

#pragma once

#include "attention/sequences.cuh"

namespace te::attention {

struct Modified {
  // Only the backward pass has the derivative.
  float score, derivative;
};

// A finite score stays finite, since a bias may be the lowest number in order to hide a key.
TE_DEVICE float to_log2(float score) {
  return (score < -0x1p126f && score > minus_infinity() ? -0x1p126f : score) * kLog2E;
}

// `Variations` lists, for each capture, a bit for each dimension along which it varies.
template <class Config, class Variations, class... Elements>
class ScoreFunction {
public:
  using Index = typename Config::Index;

  TE_DEVICE ScoreFunction(const Sequences<Config> &sequences, const Elements *...captures)
      : sequences(sequences), captures{captures...} {}

  // Takes the product before it is scaled. Tokens before a sequence's first read the first's
  // captures.
  TE_DEVICE Modified operator()(float product, Index sequence, Index shift, int head, Index query,
                                Index key) const {
    const float scaled = product * Config::kScale;
    if constexpr (Config::kModifiesScores) {
      const Index place[] = {sequence, head, most<Index>(query, 0), most<Index>(key, 0)};
      int next = 0;
      const float in[] = {scaled, from_bits(u32(query + shift)), from_bits(u32(key)),
                          load<Elements>(next++, place)...};
      float out[2] = {};
      Config::compute(in, out);
      return {out[0], out[1]};
    } else {
      return {scaled, 1};
    }
  }

private:
  template <class T>
  TE_DEVICE float load(int capture, const Index (&place)[4]) const {
    const Index sizes[] = {0, Config::kHeads, sequences.queries.length, sequences.keys.length};
    i64 index = 0;
    TE_UNROLL
    for (int axis = 0; axis < 4; ++axis)
      if (Variations::at(capture) >> axis & 1)
        index = index * sizes[axis] + place[axis];
    return widen(static_cast<const T *>(captures[capture])[index]);
  }

  const Sequences<Config> &sequences;
  const void *captures[sizeof...(Elements) + 1];
};

} // namespace te::attention
