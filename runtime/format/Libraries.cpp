#include "runtime/format/Libraries.h"

#include <algorithm>
#include <charconv>

namespace te::format {
namespace {

constexpr int64_t kMebibyte = int64_t{1} << 20;

int64_t roundUp(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

} // namespace

std::optional<int> parseComputeCapability(std::string_view target) {
  if (!target.starts_with("sm_"))
    return std::nullopt;
  target.remove_prefix(3);
  if (target.ends_with('a'))
    target.remove_suffix(1);
  int capability = 0;
  const char *end = target.data() + target.size();
  auto [stop, error] = std::from_chars(target.data(), end, capability);
  if (error != std::errc() || stop != end || capability < 10)
    return std::nullopt;
  return capability;
}

int64_t getGemmScratchBytes(int computeCapability) {
  return (computeCapability >= 90 ? 32 : 4) * kMebibyte;
}

std::optional<std::string> whyCudnnRefuses(const AttentionProblem &problem, int computeCapability) {
  const int major = computeCapability / 10;
  if (!problem.sixteenBit)
    return "cuDNN attention takes FP16 and BF16 only";
  if (problem.headDim % 8 != 0 || problem.valueDim % 8 != 0)
    return "cuDNN needs head sizes that are multiples of 8";
  const int64_t largestHead = major == 9 ? 256 : 128;
  if (std::max(problem.headDim, problem.valueDim) > largestHead)
    return "cuDNN takes head sizes up to " + std::to_string(largestHead) + " on this target";
  if (problem.dropout && problem.bottomRight && problem.windowRight >= 0)
    return "cuDNN has no dropout under a bottom-right causal mask";
  if (problem.dropout && problem.deterministic && major == 10)
    return "cuDNN has no deterministic dropout on this target";
  return std::nullopt;
}

int64_t getAttentionScratchBytes(const AttentionProblem &problem, bool backward) {
  // cuDNN states its need only on a GPU. This counts what its engines keep, in whole tiles, with
  // room to spare; the runtime passes over an engine that wants more.
  const int64_t heads = problem.batch * problem.heads;
  const int64_t queries = roundUp(problem.queryLength, 256), keys = roundUp(problem.keyLength, 256);
  const int64_t headDim = roundUp(problem.headDim, 64), valueDim = roundUp(problem.valueDim, 64);
  const int64_t rowStatistics = heads * queries * 4;
  int64_t bytes = 4 * kMebibyte + rowStatistics;
  if (!backward)
    return bytes;

  const int64_t querySums = heads * queries * headDim * 4;
  bytes += 3 * rowStatistics + 2 * querySums;
  // Key and value gradients are formed for each query head, then summed over the group.
  if (problem.heads != problem.kvHeads)
    bytes += heads * keys * (headDim + valueDim) * 4;
  // The deterministic algorithm stores the gradient of every score.
  if (problem.deterministic)
    bytes += heads * queries * keys * 2;
  return bytes;
}

} // namespace te::format
