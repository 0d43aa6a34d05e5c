// Chooses a GEMM's algorithm by timing it.

#include "runtime/core/Error.h"
#include "runtime/cuda/Gemm.h"
#include "runtime/format/Libraries.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <random>

namespace te::runtime {
namespace {

constexpr int kCandidates = 16;
constexpr int kRounds = 5;
/// The operations in one timed sample: about 2 ms of FP8 products on an H100.
constexpr double kSampleOperations = 2.5e12;
/// A later candidate must beat the heuristic's choice by more than the noise of the timing.
constexpr float kRequiredRatio = 0.99F;

/// A value between 1/8 and 2 in magnitude, with a random sign and mantissa.
uint32_t drawElement(format::DataType type, std::mt19937 &random) {
  const int bits = static_cast<int>(format::getBytes(type, 8));
  int exponentBits = 8;
  if (type == format::DataType::F8E4M3)
    exponentBits = 4;
  else if (type == format::DataType::F8E5M2 || type == format::DataType::F16)
    exponentBits = 5;
  const int mantissaBits = bits - 1 - exponentBits;
  const uint32_t draw = random();
  const uint32_t exponent = (1U << (exponentBits - 1)) - 1 - (draw >> 29 & 3);
  return (draw >> 31) << (bits - 1) | exponent << mantissaBits | draw % (1U << mantissaBits);
}

/// Zeros would draw less power than real data, and so run at a clock that training never sees.
Owned<void *> allocateRandom(const Driver &driver, format::DataType type, int64_t elements,
                             CUstream stream) {
  constexpr int64_t kPatternElements = 65521; // A prime, so that rows do not repeat.
  if (type == format::DataType::F4E2M1) {
    // Any byte is a pair of finite codes.
    elements = format::getBytes(type, elements);
    type = format::DataType::F8E4M3;
  }
  const int64_t elementBytes = format::getBytes(type, 1), bytes = elements * elementBytes;
  std::vector<std::byte> pattern(std::min(elements, kPatternElements) * elementBytes);
  std::mt19937 random(elements);
  for (size_t offset = 0; offset < pattern.size(); offset += elementBytes) {
    static_assert(std::endian::native == std::endian::little);
    const uint32_t element = drawElement(type, random);
    std::memcpy(&pattern[offset], &element, elementBytes);
  }

  Owned<void *> memory = driver.allocate(bytes);
  const CUdeviceptr start = toDevicePointer(memory.get());
  TE_CHECKED(driver, cuMemcpyHtoDAsync, start, pattern.data(), pattern.size(), stream);
  for (int64_t filled = std::ssize(pattern); filled < bytes; filled *= 2)
    TE_CHECKED(driver, cuMemcpyDtoDAsync, start + filled, start, std::min(filled, bytes - filled),
               stream);
  TE_CHECKED(driver, cuStreamSynchronize, stream);
  return memory;
}

Owned<void *> allocateScales(const Driver &driver, format::ScaleMode mode, int64_t rows,
                             int64_t columns, CUstream stream) {
  const int64_t entries = format::countScales(mode, rows, columns);
  if (format::getScaleEntryBytes(mode) == sizeof(float))
    return allocateRandom(driver, format::DataType::F32, entries, stream);
  constexpr uint8_t kOneInE8M0 = 0x7F, kOneInE4M3 = 0x38;
  Owned<void *> memory = driver.allocate(entries);
  TE_CHECKED(driver, cuMemsetD8Async, toDevicePointer(memory.get()),
             mode == format::ScaleMode::Vector32 ? kOneInE8M0 : kOneInE4M3, entries, stream);
  return memory;
}

struct Candidate {
  cublasLtMatmulAlgo_t algorithm;
  /// A graph, so that the host's speed plays no part.
  Owned<CUgraphExec> sample;
  std::array<float, kRounds> milliseconds{};

  float getMedian() const {
    std::array sorted = milliseconds;
    std::ranges::sort(sorted);
    return sorted[kRounds / 2];
  }
};

/// The candidates take turns, because the clock falls as the card warms up.
void timeCandidates(const Driver &driver, std::span<Candidate> candidates, CUstream stream) {
  const Owned<CUevent> start = driver.createEvent(), stop = driver.createEvent();
  for (int round = 0; round < kRounds; ++round)
    for (Candidate &candidate : candidates) {
      // The first launch keeps the device busy while the timed one is enqueued.
      TE_CHECKED(driver, cuGraphLaunch, candidate.sample.get(), stream);
      TE_CHECKED(driver, cuEventRecord, start.get(), stream);
      TE_CHECKED(driver, cuGraphLaunch, candidate.sample.get(), stream);
      TE_CHECKED(driver, cuEventRecord, stop.get(), stream);
      TE_CHECKED(driver, cuEventSynchronize, stop.get());
      TE_CHECKED(driver, cuEventElapsedTime, &candidate.milliseconds[round], start.get(),
                 stop.get());
    }
}

} // namespace

void tuneGemm(const Driver &driver, GemmPlan &plan) {
  const std::vector<cublasLtMatmulAlgo_t> algorithms = plan.findAlgorithms(kCandidates);
  if (algorithms.size() == 1)
    return;

  const GemmCall &call = plan.getCall();
  const format::Gemm &gemm = *call.command;
  const Owned<CUstream> stream = driver.createStream();
  std::vector<Owned<void *>> memory;
  auto allocate = [&](format::DataType type, int64_t elements) {
    return memory.emplace_back(allocateRandom(driver, type, elements, stream.get())).get();
  };
  auto allocateScalesOf = [&](const format::Matrix &codes, int64_t rows) -> const void * {
    if (!codes.scale_inv())
      return nullptr;
    memory.push_back(allocateScales(driver, codes.scale_mode(), rows, call.k, stream.get()));
    return memory.back().get();
  };
  const GemmOperands operands{
      .a = allocate(gemm.a()->type(), (gemm.a_transposed() ? call.k : call.m) * gemm.a()->pitch()),
      .b = allocate(gemm.b()->type(), (gemm.b_transposed() ? call.k : call.n) * gemm.b()->pitch()),
      .aScale = allocateScalesOf(*gemm.a(), call.m),
      .bScale = allocateScalesOf(*gemm.b(), call.n),
      .alpha = gemm.alpha() ? allocate(format::DataType::F32, 1) : nullptr,
      .bias = gemm.bias() ? allocate(gemm.bias()->type(), call.n) : nullptr,
      .result = allocate(gemm.result()->type(), call.m * gemm.result()->pitch()),
      .scratch = memory.emplace_back(driver.allocate(gemm.scratch_bytes())).get()};

  const double operations = 2.0 * double(call.m) * double(call.n) * double(call.k);
  const int repeats = static_cast<int>(std::clamp(kSampleOperations / operations, 1.0, 20.0));
  std::vector<Candidate> candidates;
  for (const cublasLtMatmulAlgo_t &algorithm : algorithms) {
    plan.setAlgorithm(algorithm);
    try {
      plan.run(operands, stream.get());
    } catch (const Error &) {
      // The heuristic does not promise that its later suggestions run.
      if (candidates.empty())
        throw;
      continue;
    }
    candidates.push_back({algorithm, driver.capture(stream.get(), [&] {
                            for (int repeat = 0; repeat < repeats; ++repeat)
                              plan.run(operands, stream.get());
                          })});
  }

  timeCandidates(driver, candidates, stream.get());
  const Candidate &first = candidates.front();
  const Candidate &fastest = *std::ranges::min_element(candidates, {}, &Candidate::getMedian);
  const bool wins = fastest.getMedian() < kRequiredRatio * first.getMedian();
  plan.setAlgorithm(wins ? fastest.algorithm : first.algorithm);
}

} // namespace te::runtime
