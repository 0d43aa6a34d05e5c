// The simulator must run correct kernels correctly, and expose each kind of faulty one.

#include "Arena.h"
#include "platform.cuh"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <vector>

using namespace te;

namespace {

constexpr int kThreads = 128;
constexpr unsigned kCtas = 3;
constexpr unsigned kSharedBytes = kThreads * sizeof(float);

/// Runs a kernel that has an element of its one argument for each thread.
template <void (*Function)(float *)>
std::vector<float> run(unsigned sharedBytes = kSharedBytes) {
  std::vector<float> results(size_t{kCtas} * kThreads);
  auto argument = reinterpret_cast<host::Argument>(results.data());
  host::launch(host::describeKernel<Function>("tested", kThreads), {kCtas, sharedBytes}, &argument);
  return results;
}

u32 getElement() { return cta_index() * kThreads + thread_index(); }

template <bool Waits>
void mirror(float *results) {
  auto *shared = reinterpret_cast<float *>(shared_memory());
  shared[thread_index()] = float(getElement());
  if (Waits)
    sync_cta();
  results[getElement()] = shared[kThreads - 1 - thread_index()];
}

void sumWarp(float *results) {
  auto sum = float(thread_index());
  for (int mask = 1; mask < host::kWarpSize; mask *= 2)
    sum += shuffle_xor(sum, mask);
  results[getElement()] = sum;
}

void barrierInOneWarp(float *) {
  if (thread_index() < host::kWarpSize)
    sync_cta();
}

void twoBarriers(float *results) {
  if (thread_index() < host::kWarpSize) {
    sync_cta();
    return;
  }
  sync_cta();
}

void shuffleInHalfAWarp(float *results) {
  if (thread_index() % 2 == 0)
    results[getElement()] = shuffle(1, 0);
}

void storeBeyondTheEnd(float *results) { results[getElement() + 1] = 0; }

void storeMisaligned(float *results) { *reinterpret_cast<u64 *>(results + 1) = 0; }

TEST(Simulator, BarrierOrdersSharedMemory) {
  std::vector<float> results = run<mirror<true>>();
  for (size_t element = 0; element < results.size(); ++element)
    ASSERT_EQ(results[element], element ^ (kThreads - 1));
}

TEST(Simulator, ShufflesStayInTheirWarp) {
  std::vector<float> results = run<sumWarp>();
  for (size_t element = 0; element < results.size(); ++element)
    ASSERT_EQ(results[element], 496 + 1024 * (element % kThreads / host::kWarpSize));
}

TEST(Simulator, MissingBarrierReadsNans) {
  std::vector<float> results = run<mirror<false>>();
  EXPECT_EQ(std::ranges::count_if(results, [](float x) { return std::isnan(x); }),
            results.size() / 2);
}

TEST(SimulatorDeathTest, DivergenceIsReported) {
  EXPECT_DEATH(run<barrierInOneWarp>(), "thread 0 waits at the barrier .* thread 32 has finished");
  EXPECT_DEATH(run<twoBarriers>(), "thread 32 waits at the barrier");
  EXPECT_DEATH(run<shuffleInHalfAWarp>(), "waits at the shuffle .* has finished");
}

TEST(SimulatorDeathTest, BadAccessesAreReported) {
  EXPECT_DEATH(run<storeBeyondTheEnd>(), "heap-buffer-overflow");
  EXPECT_DEATH(run<mirror<true>>(kSharedBytes - sizeof(float)), "heap-buffer-overflow");
  EXPECT_DEATH(run<storeMisaligned>(), "misaligned address");
}

TEST(SimulatorDeathTest, ArenaIsClosedButForOpenParts) {
  host::Arena arena(1024);
  auto *floats = reinterpret_cast<volatile float *>(arena.getBytes().data());
  arena.open(arena.getBytes().subspan(256, 3 * sizeof(float)));
  EXPECT_TRUE(std::isnan(floats[66]));
  EXPECT_DEATH(floats[63] = 0, "use-after-poison");
  EXPECT_DEATH(floats[67] = 0, "use-after-poison");
  arena.closeAll();
  EXPECT_DEATH(floats[64] = 0, "use-after-poison");
}

TEST(Simulator, ConversionsRoundToEvenAndSaturateOnlyFp8) {
  EXPECT_EQ(pack_bf16(1.00390625F, -1.01171875F), 0xBF82'3F80U);
  EXPECT_EQ(pack_f16(65519.0F, 65520.0F), 0x7C00'7BFFU);
  EXPECT_EQ(pack_f16(0x1p-25F, 0x3p-25F), 0x0002'0000U);
  EXPECT_EQ(pack_e4m3(1e9F, -0.0F), 0x80'7E);
  EXPECT_EQ(pack_e5m2(-INFINITY, NAN), 0x7F'FB);
  for (u32 bits = 0; bits <= 0x7C00; ++bits)
    ASSERT_EQ(pack_f16(unpack_f16(u16(bits)), -unpack_f16(u16(bits))), bits * 0x1'0001 | 1U << 31);
}

} // namespace
