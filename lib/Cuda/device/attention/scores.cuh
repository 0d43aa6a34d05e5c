// The regions of a te.attention, and the tensors that they read.

#pragma once

#include "attention/sequences.cuh"

namespace te::attention {

// `Variations` lists, for each capture, a bit for each dimension along which it varies. Tokens
// before a sequence's first read the first's captures.
template <class Config, class Variations, class... Elements>
class Regions {
public:
  using Index = typename Config::Index;

  // Only the backward pass has derivatives: by the old score, and by each trained capture.
  struct Modified {
    float score, derivative, by_capture[Config::kTrained + 1];
  };

  TE_DEVICE Regions(const Sequences<Config> &sequences, const Elements *...captures)
      : sequences(sequences), captures{captures...} {}

  // Takes the product before it is scaled.
  TE_DEVICE Modified modify(float product, const Pair<Index> &pair) const {
    Modified modified{product * Config::kScale, 1};
    if constexpr (Config::kModifiesScores) {
      float out[kOutputs] = {};
      compute(modified.score, pair, out);
      const float score = out[Config::kMasks];
      modified = {score < -0x1p19f ? minus_infinity() : score, out[Config::kMasks + 1]};
      TE_UNROLL
      for (int capture = 0; capture < Config::kTrained; ++capture)
        modified.by_capture[capture] = out[Config::kMasks + 2 + capture];
    }
    return modified;
  }

  // What the region `mask` says.
  TE_DEVICE bool sees(const Pair<Index> &pair) const {
    if constexpr (Config::kMasks) {
      float out[kOutputs];
      compute(0, pair, out);
      return to_bits(out[0]) != 0;
    }
    return true;
  }

private:
  static constexpr int kOutputs = Config::kMasks + 2 + Config::kTrained;

  // Both regions are one function, of which each caller keeps only what it uses.
  TE_DEVICE void compute(float score, const Pair<Index> &pair, float (&out)[kOutputs]) const {
    const Index place[] = {pair.sequence, pair.head, most<Index>(pair.query, 0),
                           most<Index>(pair.key, 0)};
    int next = 0;
    const float in[] = {score, from_bits(u32(pair.query + pair.shift)), from_bits(u32(pair.key)),
                        load<Elements>(next++, place)...};
    Config::compute(in, out);
  }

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
