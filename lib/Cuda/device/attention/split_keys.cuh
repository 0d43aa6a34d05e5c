// Merges attentions of the same queries over several ranges of keys.

#pragma once

#include "attention/sequences.cuh"
#include "core/warp.cuh"

namespace te {
namespace attention {

// `Config::kSplits` for each element of log_sum_exp. One that saw no key has minus infinity.
template <class Config>
struct Parts {
  float *outputs, *log_sum_exps;

  TE_DEVICE float *output(i64 part) const { return outputs + part * Config::kValueSize; }
};

} // namespace attention

// A CTA has one head of one query, and a thread for each of its columns. The sequences are not
// packed, and any buffer may stand in for their lengths.
template <class Config, class T>
TE_DEVICE void merge_split_keys(u32 cta, const void *query_lengths, const float *outputs,
                                const float *log_sum_exps, T *output, float *log_sum_exp, i64 batch,
                                i64 query_length, i64, i64) {
  using namespace attention;
  const Side<Config> side{nullptr, static_cast<const i32 *>(query_lengths), int(batch),
                          int(query_length)};
  const Parts<Config> parts{const_cast<float *>(outputs), const_cast<float *>(log_sum_exps)};
  const int query = cta % side.length, head = cta / side.length % Config::kHeads;
  const Span<int> span = side.span(cta / side.length / Config::kHeads);
  const i64 first = i64(cta) * Config::kSplits;
  const int splits = query < span.length ? Config::kSplits : 0;

  float largest = kLowestScore, total = 0, sum = 0;
  for (int split = 0; split < splits; ++split)
    largest = fmaxf(largest, log_sum_exps[first + split]);
  for (int split = 0; split < splits; ++split) {
    const float weight = expf(log_sum_exps[first + split] - largest);
    total += weight;
    sum = fmaf(weight, parts.output(first + split)[thread_index()], sum);
  }
  output[(i64(span.first + query) * Config::kHeads + head) * Config::kValueSize + thread_index()] =
      narrow<T>(total == 0 ? 0 : sum / total);
  if (thread_index() == 0)
    log_sum_exp[cta] = total == 0 ? 0 : largest + logf(total);
}

} // namespace te
