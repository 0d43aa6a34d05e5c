#include "te/Interpreter/Scaling.h"

#include <gtest/gtest.h>

#include <limits>

using namespace mlir::te;
using namespace mlir::te::interpreter;

namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr float kLargest = std::numeric_limits<float>::max();

TEST(Amax, SkipsNaNsAndCountsInfinities) {
  EXPECT_EQ(computeAmax({}), 0);
  EXPECT_EQ(computeAmax({kNaN}), 0);
  EXPECT_EQ(computeAmax({kNaN, -3, kNaN, 2}), 3);
  EXPECT_EQ(computeAmax({1, -kInfinity}), kInfinity);
}

TEST(CurrentScale, IsOneWithoutAUsableAmax) {
  for (float amax : {0.0F, kInfinity, kNaN})
    EXPECT_EQ(computeScale(amax, 448, 0, false), 1) << amax;
  EXPECT_EQ(computeScale(kNaN, 448, 2, false), 1);
}

TEST(CurrentScale, RaisesTheAmaxToEpsilon) {
  EXPECT_EQ(computeScale(0, 448, 2, false), 224);
  EXPECT_EQ(computeScale(4, 448, 2, false), 112);
}

TEST(CurrentScale, RoundsDownToAPowerOfTwo) {
  EXPECT_EQ(computeScale(1, 448, 0, true), 256);
  EXPECT_EQ(computeScale(7, 448, 0, true), 64);
}

TEST(CurrentScale, StaysFinite) {
  EXPECT_EQ(computeScale(1e-37F, 448, 0, false), kLargest);
  EXPECT_EQ(computeScale(1e-37F, 448, 0, true), 0x1p127F);
}

using History = std::vector<float>;
using Slot = std::pair<float, History>;

Slot update(AmaxAlgorithm algorithm, History history) {
  float scale = 5;
  updateSlot(algorithm, 448, scale, {history.data(), history.size()});
  return {scale, history};
}

TEST(DelayedScale, CountsTheOldestAmaxBeforeDroppingIt) {
  EXPECT_EQ(update(AmaxAlgorithm::Max, {2, 8, 1, 4}), Slot(56, {0, 1, 4, 2}));
}

TEST(DelayedScale, MostRecentIgnoresTheHistory) {
  EXPECT_EQ(update(AmaxAlgorithm::MostRecent, {2, 8, 1, 4}), Slot(224, {0, 1, 4, 2}));
}

TEST(DelayedScale, AnIdleSlotDoesNotAge) {
  EXPECT_EQ(update(AmaxAlgorithm::Max, {0, 8, 1, 4}), Slot(5, {0, 8, 1, 4}));
}

TEST(DelayedScale, AHistoryOfOneIsCleared) {
  EXPECT_EQ(update(AmaxAlgorithm::Max, {2}), Slot(224, {0}));
}

TEST(DelayedScale, AnInfiniteAmaxIsStoredAndKeepsTheScale) {
  EXPECT_EQ(update(AmaxAlgorithm::Max, {kInfinity, 1, 2}), Slot(5, {0, 2, kInfinity}));
  EXPECT_EQ(update(AmaxAlgorithm::Max, {1, kInfinity, 2}), Slot(5, {0, 2, 1}));
}

TEST(DelayedScale, IgnoresANaNInTheHistory) {
  EXPECT_EQ(update(AmaxAlgorithm::Max, {2, kNaN, 4}), Slot(112, {0, 4, 2}));
}

TEST(DelayedScale, StaysFinite) { EXPECT_EQ(update(AmaxAlgorithm::Max, {1e-37F}).first, kLargest); }

} // namespace
