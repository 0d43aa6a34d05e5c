#include "runtime/format/Libraries.h"

#include <algorithm>

namespace te::format {
namespace {

constexpr int64_t kMebibyte = int64_t{1} << 20;

int64_t divideUp(int64_t value, int64_t step) { return (value + step - 1) / step; }
int64_t roundUp(int64_t value, int64_t step) { return divideUp(value, step) * step; }

} // namespace

int64_t padCodes(DataType type, int64_t length) {
  if (!isCode(type))
    return length;
  return roundUp(length, isFp8(type) ? kMatrixAlignment : 2 * kMatrixAlignment);
}

int64_t getScaleEntryBytes(ScaleMode mode) {
  return mode == ScaleMode::Vector32 || mode == ScaleMode::Vector16 ? 1 : 4;
}

int64_t countScales(ScaleMode mode, int64_t rows, int64_t columns) {
  switch (mode) {
  case ScaleMode::Tensor:
    break;
  case ScaleMode::Vector128:
    return rows * divideUp(columns, 128);
  case ScaleMode::Square128:
    return divideUp(rows, kScaleTileRows) * roundUp(divideUp(columns, 128), 4);
  case ScaleMode::Vector32:
    return roundUp(rows, kScaleTileRows) * roundUp(divideUp(columns, 32), 4);
  case ScaleMode::Vector16:
    return roundUp(rows, kScaleTileRows) * roundUp(divideUp(columns, 16), 4);
  }
  return 1;
}

std::optional<std::string> whyCublasRefuses(ScaleMode a, ScaleMode b, int computeCapability) {
  if (hasFp32Blocks(a) != hasFp32Blocks(b) || (!hasFp32Blocks(a) && a != b))
    return "has no GEMM for operands with different kinds of scales";
  if (a == ScaleMode::Tensor && computeCapability < 89)
    return "has no FP8 GEMM";
  if (hasFp32Blocks(a) && computeCapability != 90)
    return "has no GEMM for FP8 with FP32 block scales";
  if (a == ScaleMode::Square128 && b == ScaleMode::Square128)
    return "has no GEMM for 128x128 blocks on both sides";
  if (a == ScaleMode::Vector32 && computeCapability < 100)
    return "has no MXFP8 GEMM";
  if (a == ScaleMode::Vector16 && computeCapability < 100)
    return "has no NVFP4 GEMM";
  return std::nullopt;
}

static int64_t getStagedScaleBytes(int64_t rows, int64_t k) {
  const int64_t entries = countScales(ScaleMode::Vector128, roundUp(rows, kBlockGemmRows), k);
  return roundUp(entries * getScaleEntryBytes(ScaleMode::Vector128), kScratchAlignment);
}

GemmStaging::GemmStaging(int64_t m, int64_t n, int64_t k, int64_t resultPitchBytes)
    : bScales(getStagedScaleBytes(m, k)), lastRows(bScales + getStagedScaleBytes(n, k)),
      end(lastRows + kBlockGemmRows * resultPitchBytes) {}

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
  // The deterministic algorithm stores the gradient of every score. Past the limit, which no
  // arena may reach, the product could overflow.
  constexpr double kLimit = 0x1p57;
  if (problem.deterministic)
    bytes +=
        static_cast<int64_t>(std::min(2 * double(heads) * double(queries) * double(keys), kLimit));
  return bytes;
}

} // namespace te::format
