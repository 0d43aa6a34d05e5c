// From a warpgroup's two products of a step, the probabilities and the gradient of the scores.

#pragma once

#include "attention/backward_layout.cuh"
#include "attention/capture_grads.cuh"
#include "attention/dropout.cuh"

namespace te::attention {

// The products are transposed, with a row for each of 64 keys.
template <class Config, class Regions>
class ScoreGradient {
  using Layout = BackwardLayout<Config>;
  static constexpr int kQueries = Layout::kQueries;

public:
  using Product = float[kQueries / 2];

  struct Step {
    // The tile's number in this CTA.
    u32 item;
    // The warpgroup's first key, and the query on its diagonal.
    int key, diagonal;
    // The step's first query, and its number in the tile.
    int query, index;
    bool is_partial;
    // The elements that dropout keeps, and that the region `mask` lets through.
    u64 kept, seen;
  };

  TE_DEVICE ScoreGradient(const Sequences<Config> &sequences, const Regions &regions,
                          const i64 *seed, float *terms)
      : sequences(sequences), regions(regions), seed(seed), terms(terms) {}

  // Beside the products this would be short of registers.
  TE_DEVICE void prepare(Step &step) const {
    if constexpr (Config::kThreshold > 0)
      step.kept = draw_for_keys<Config::kThreshold, kQueries>(
          RandomBits(seed, 0), step.key, [&](int column) {
            return u32(
                sequences.statistic(work(step).sequence, head(step), most(step.query + column, 0)));
          });
    if (step.is_partial)
      step.seen = find_elements<kQueries / 2>(
          [&](int row, int column) { return regions.sees(pair(step, row, column)); });
  }

  // One number for each of a thread's queries.
  using Statistics = float[kQueries / 16][4];

  // This goes before the products start, since a load would wait behind them.
  static TE_DEVICE void load_shifts(Statistics &shifts, u32 use) {
    if constexpr (!Config::kModifiesScores)
      load(shifts, Layout::statistic(use, own_column()));
  }

  // `scores` become the probabilities after dropout, and `pulls`, which are their gradients, become
  // those of the scores. Each is ready once its function has returned.
  template <class AwaitScores, class AwaitPulls>
  TE_DEVICE void differentiate(const Step &step, u32 use, const Statistics &shifts, Product &scores,
                               Product &pulls, AwaitScores await_scores,
                               AwaitPulls await_pulls) const {
    const u32 statistics = Layout::statistic(use, own_column());
    await_scores();
    if constexpr (Config::kModifiesScores) {
      await_pulls();
      return differentiate_modified(step, statistics, scores, pulls);
    }
    TE_UNROLL
    for (int index = 0; index < kQueries / 2; ++index)
      scores[index] = fmaf(scores[index], Config::kScale * kLog2E, pick(shifts, index));
    Statistics deltas;
    load(deltas, statistics + 4 * kQueries);
    TE_UNROLL
    for (int index = 0; index < kQueries / 2; ++index)
      scores[index] = fast_exp2(scores[index]);
    mask(step, scores);
    // What is dropped is marked by its sign, which frees the registers of the bits.
    if constexpr (Config::kThreshold > 0) {
      TE_UNROLL
      for (int index = 0; index < kQueries / 2; ++index)
        scores[index] = step.kept >> index & 1 ? scores[index] : -scores[index];
    }
    pin<kQueries / 2>(scores);

    await_pulls();
    TE_UNROLL
    for (int index = 0; index < kQueries / 2; ++index) {
      const float probability = scores[index], delta = pick(deltas, index);
      if constexpr (Config::kThreshold > 0) {
        scores[index] = max_or_nan(probability, 0) * Config::kKeptFactor;
        pulls[index] = fmaf(scores[index], pulls[index], -fabsf(probability) * delta);
      } else {
        pulls[index] = probability * (pulls[index] - delta);
      }
    }
  }

private:
  static TE_DEVICE const Work<Config> &work(const Step &step) {
    return Layout::shared_work(step.item);
  }
  static TE_DEVICE int head(const Step &step) {
    return Layout::Steps::head(work(step).head, step.index);
  }

  static TE_DEVICE Pair<int> pair(const Step &step, int row, int column) {
    return {work(step).sequence.index, step.key - step.diagonal, head(step), step.query + column,
            step.key + row};
  }

  // Queries before the first have a shift of minus infinity. That hides them, unless a region makes
  // NaNs of their scores.
  static TE_DEVICE void mask(const Step &step, Product &product) {
    mask_band<Config::kRight, Config::kLeft>(product, step.diagonal - step.query,
                                             Config::kModifiesScores ? -step.query : 0, 0.0f);
    if (step.key < 0) {
      TE_UNROLL
      for (int index = 0; index < kQueries / 2; ++index)
        product[index] = step.key + row_of(index) < 0 ? 0.0f : product[index];
    }
    if (step.is_partial)
      keep_only(product, step.seen, 0.0f);
  }

  // In one sweep, since the registers cannot hold the derivatives too.
  TE_DEVICE void differentiate_modified(const Step &step, u32 statistics, Product &scores,
                                        Product &pulls) const {
    const Pair<int> corner = pair(step, 0, 0);
    TermWriter writer(*this, step);
    TE_UNROLL
    for (int first = 0; first < kQueries / 2; first += 4) {
      float shifts[2], deltas[2];
      const u32 address = statistics + first / 8 * 64 + first % 8 * 2;
      load_shared(address, shifts);
      load_shared(address + 4 * kQueries, deltas);
      TE_UNROLL
      for (int index = first; index < first + 4; ++index) {
        Pair<int> own = corner;
        own.query += column_of(index);
        own.key += row_of(index);
        const auto modified = regions.modify(scores[index], own);
        const float probability = fast_exp2(modified.score * kLog2E + shifts[index % 2]);
        const float factor =
            Config::kThreshold == 0 || step.kept >> index & 1 ? Config::kKeptFactor : 0;
        const float grad = probability * fmaf(pulls[index], factor, -deltas[index % 2]);
        scores[index] = probability * factor;
        pulls[index] = grad * modified.derivative;
        writer.add(index, grad, modified.by_capture);
      }
    }
    writer.finish();
    mask(step, scores);
    mask(step, pulls);
  }

  // A step's terms of the captures' gradients. Those of hidden pairs stay zero.
  class TermWriter {
  public:
    TE_DEVICE TermWriter(const ScoreGradient &owner, const Step &step) {
      if constexpr (Config::kTrained > 0) {
        const Sequence<Config> &sequence = work(step).sequence;
        const CaptureTerms<Config> all{owner.terms, owner.sequences};
        pitch = owner.sequences.keys.length;
        capture_pitch = all.at(0, 1, 0, 0, 0) - all.data;
        seen = find_elements<kQueries / 2>([&](int row, int column) {
          return sequence.queries_of(step.key + row, 1).contains(step.query + column);
        });
        seen &= step.is_partial ? step.seen : seen;
        TE_UNROLL
        for (int row = 0; row < 2; ++row) {
          const int key = step.key + own_row() + 8 * row;
          rows[row] = key < 0 ? nullptr : &all.of(sequence, 0, head(step), 0, key);
        }
        query = step.query;
      }
    }

    TE_DEVICE void add(int index, float grad, const float *derivatives) {
      TE_UNROLL
      for (int capture = 0; capture < Config::kTrained; ++capture) {
        const int row = index / 2 % 2;
        const float term = grad * derivatives[capture];
        if (seen >> index & 1) {
          if constexpr (Config::kTermsForQueries)
            rows[row][capture * capture_pitch + i64(query + column_of(index)) * pitch] = term;
          else
            sums[capture][row] += term;
        }
      }
    }

    TE_DEVICE void finish() const {
      TE_UNROLL
      for (int capture = 0; capture < (Config::kTermsForQueries ? 0 : Config::kTrained);
           ++capture) {
        TE_UNROLL
        for (int row = 0; row < 2; ++row) {
          const float sum = sum_lanes<4>(sums[capture][row]);
          if (rows[row] && own_column() == 0)
            rows[row][capture * capture_pitch] += sum;
        }
      }
    }

  private:
    float *rows[2], sums[Config::kTrained + 1][2] = {};
    i64 capture_pitch;
    int query, pitch;
    u64 seen;
  };

  static TE_DEVICE void load(Statistics &statistics, u32 address) {
    TE_UNROLL
    for (int part = 0; part < kQueries / 16; ++part)
      load_shared(address + 64 * part, statistics[part]);
  }

  // For an element of a thread's scores.
  static TE_DEVICE float pick(const Statistics &statistics, int index) {
    return statistics[index / 8][index / 4 % 2 * 2 + index % 2];
  }

  const Sequences<Config> &sequences;
  const Regions &regions;
  const i64 *seed;
  float *terms;
};

} // namespace te::attention
