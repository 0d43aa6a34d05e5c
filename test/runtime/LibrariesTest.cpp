// What the compiler assumes of NVIDIA's libraries, and how a missing one is reported.

#include "runtime/format/Libraries.h"
#include "runtime/core/Error.h"
#include "runtime/cuda/DynamicLibrary.h"
#include "runtime/format/Targets.h"
#include "test/runtime/Support.h"

namespace te::test {
namespace {

using namespace format;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr AttentionProblem kLlama8b{.batch = 2,
                                    .queryLength = 4096,
                                    .keyLength = 4096,
                                    .heads = 32,
                                    .kvHeads = 8,
                                    .headDim = 128,
                                    .valueDim = 128,
                                    .windowRight = 0};

TEST(Libraries, ParsesTargets) {
  EXPECT_EQ(parseComputeCapability("sm_80"), 80);
  EXPECT_EQ(parseComputeCapability("sm_120a"), 120);
  for (const char *target : {"", "sm_", "sm_a", "sm_90b", "sm_-90", "compute_90"})
    EXPECT_EQ(parseComputeCapability(target), std::nullopt) << target;
}

TEST(Libraries, ChoosesTheTargetOfACard) {
  EXPECT_EQ(chooseTarget(86), "sm_80");
  EXPECT_EQ(chooseTarget(89), "sm_89");
  EXPECT_EQ(chooseTarget(90), "sm_90a");
  EXPECT_EQ(chooseTarget(100), "sm_100a");
  EXPECT_EQ(chooseTarget(120), "sm_120a");
  EXPECT_EQ(chooseTarget(75), std::nullopt);
  EXPECT_EQ(chooseTarget(103), "sm_103a");
  EXPECT_EQ(chooseTarget(107), "sm_100f");
  EXPECT_EQ(chooseTarget(110), std::nullopt);
  EXPECT_EQ(chooseTarget(121), "sm_121a");
}

TEST(Libraries, AFamilyTargetRunsOnItsWholeFamily) {
  EXPECT_TRUE(runsOn("sm_100f", 100));
  EXPECT_TRUE(runsOn("sm_100f", 103));
  EXPECT_TRUE(runsOn("sm_120f", 121));
  EXPECT_FALSE(runsOn("sm_100f", 120));
  EXPECT_FALSE(runsOn("sm_100a", 103));
}

TEST(Libraries, KnowsWhatCudnnRefuses) {
  auto whyRefused = [](int capability, void (*change)(AttentionProblem &)) {
    AttentionProblem problem = kLlama8b;
    change(problem);
    return whyCudnnRefuses(problem, capability).value_or("");
  };
  EXPECT_EQ(whyRefused(90, [](AttentionProblem &p) { p.headDim = 256; }), "");
  EXPECT_THAT(whyRefused(80, [](AttentionProblem &p) { p.headDim = 256; }), HasSubstr("up to 128"));
  EXPECT_THAT(whyRefused(90, [](AttentionProblem &p) { p.valueDim = 20; }), HasSubstr("of 8"));
  EXPECT_THAT(whyRefused(90, [](AttentionProblem &p) { p.sixteenBit = false; }), HasSubstr("BF16"));
  EXPECT_THAT(whyRefused(90, [](AttentionProblem &p) { p.dropout = p.bottomRight = true; }),
              HasSubstr("dropout"));
}

// The figures are the most that any engine of cuDNN 9.19 asks for on sm_90.
TEST(Libraries, PlansEnoughScratchForCudnn) {
  constexpr int64_t kMebibyte = 1 << 20;
  AttentionProblem problem = kLlama8b;
  EXPECT_GT(getAttentionScratchBytes(problem, /*backward=*/true), 385 * kMebibyte);
  problem.deterministic = true;
  EXPECT_GT(getAttentionScratchBytes(problem, /*backward=*/true), 2177 * kMebibyte);
}

TEST(Libraries, NamesAMissingLibraryOrFunction) {
  using runtime::DynamicLibrary;
  EXPECT_THAT([] { return DynamicLibrary("libabsent.so.3", "Absent 3"); },
              ThrowsMessage<runtime::Error>(
                  HasSubstr("Absent 3 is needed, but cannot be loaded: libabsent.so.3")));
  EXPECT_THAT([] { return DynamicLibrary("libm.so.6", "Math 7").lookUp<void()>("sin7"); },
              ThrowsMessage<runtime::Error>(
                  testing::MatchesRegex("Math 7 is needed, but /.*/libm.so.6 lacks sin7")));
}

} // namespace
} // namespace te::test
