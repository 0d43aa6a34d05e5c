// The softmax of a thread's two rows of scores, which arrive a tile at a time.

#pragma once

#include "attention/sequences.cuh"
#include "core/warp.cuh"

namespace te::attention {

// Over one of a thread's two rows. In two chains, so that neither waits for its own last result.
template <class T, int Count, class Combine>
TE_DEVICE T fold(const T (&values)[Count], int row, Combine combine) {
  T even = values[2 * row], odd = values[2 * row + 1];
  TE_UNROLL
  for (int index = 4; index < Count; index += 4) {
    even = combine(even, values[index + 2 * row]);
    odd = combine(odd, values[index + 2 * row + 1]);
  }
  return combine(even, odd);
}

// It takes the products, if `Config::kScale` is all that changes them, and that is then positive.
// Otherwise it takes the scores in units of log2. Four neighbouring lanes share each row.
template <class Config>
class OnlineSoftmax {
public:
  // Turns scores into weights. Returns whether the sums of earlier weights need `rescale`.
  template <int Count>
  TE_DEVICE bool weigh(float (&scores)[Count]) {
    float largest[2];
    TE_UNROLL
    for (int row = 0; row < 2; ++row)
      largest[row] = fold(scores, row, [](float a, float b) { return fmaxf(a, b); }) * kToLog2;
    const bool moves = follow(largest);
    TE_UNROLL
    for (int index = 0; index < Count; ++index)
      scores[index] = fast_exp2(fmaf(scores[index], kToLog2, -shifts[index / 2 % 2]));
    TE_UNROLL
    for (int row = 0; row < 2; ++row)
      totals[row] += fold(scores, row, [](float a, float b) { return a + b; });
    return moves;
  }

  // For weights that are made elsewhere, in which 1 stands for a score of `units`. `factors` gives
  // them their true size. Returns the same as `weigh`.
  TE_DEVICE bool admit(const float (&units)[2], float (&factors)[2]) {
    const bool moves = follow(units);
    TE_UNROLL
    for (int row = 0; row < 2; ++row)
      factors[row] = fast_exp2(units[row] - shifts[row]);
    return moves;
  }

  // A lane's share of such weights, at their true size.
  TE_DEVICE void count(int row, float weight) { totals[row] += weight; }

  template <int Count>
  TE_DEVICE void rescale(float (&sums)[Count]) const {
    TE_UNROLL
    for (int index = 0; index < Count; ++index)
      sums[index] *= decays[index / 2 % 2];
  }

  struct Result {
    // What makes the weights sum to one. Both are zero for a row that saw no key.
    float factor, log_sum_exp;
  };

  TE_DEVICE Result finish(int row) const {
    const float total = sum_lanes<4>(totals[row]);
    if (total == 0)
      return {0, 0};
    return {fast_reciprocal(total), (shifts[row] + fast_log2(total)) * (1 / kLog2E)};
  }

private:
  static constexpr float kToLog2 = Config::kModifiesScores ? 1 : Config::kScale * kLog2E;
  // A row's shift follows its maximum only once a weight would pass 2^8. That spares most tiles the
  // shuffles and the rescaling, and costs no precision.
  static constexpr float kSlack = 8;

  TE_DEVICE bool follow(const float (&largest)[2]) {
    const bool moves = ballot(largest[0] > shifts[0] + kSlack || largest[1] > shifts[1] + kSlack);
    if (moves) {
      TE_UNROLL
      for (int row = 0; row < 2; ++row) {
        const float raised = fmaxf(shifts[row], max_lanes<4>(largest[row]));
        decays[row] = fast_exp2(shifts[row] - raised);
        totals[row] *= decays[row];
        shifts[row] = raised;
      }
    }
    return moves;
  }

  // In units of log2. Each lane has its own share of the totals.
  float shifts[2] = {kLowestScore, kLowestScore}, totals[2] = {}, decays[2] = {};
};

} // namespace te::attention
