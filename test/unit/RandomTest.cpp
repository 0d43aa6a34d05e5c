#include "te/Interpreter/Random.h"

#include <gtest/gtest.h>

#include <vector>

using namespace mlir::te::interpreter;

namespace {

// The known answers that Random123 publishes for Philox4x32-10.
TEST(Philox, GivesThePublishedAnswers) {
  EXPECT_EQ(philox({0, 0, 0, 0}, 0), (PhiloxWords{0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8}));
  EXPECT_EQ(philox({~0U, ~0U, ~0U, ~0U}, ~uint64_t(0)),
            (PhiloxWords{0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD}));
  EXPECT_EQ(philox({0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344}, 0x299F31D0A4093822),
            (PhiloxWords{0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1}));
}

TEST(Dropout, TakesTheLowHalfOfEachWordFirst) {
  // The halves of the first answer above are E8D5 6627 C58D E169 AC4C BC57 DBD8 9B00.
  std::vector<float> values(8, 1);
  Dropout(0.75F, 0, 0, 0).apply(0, 0, values.data(), 8);
  EXPECT_EQ(values, (std::vector<float>{4, 0, 4, 4, 0, 0, 4, 0}));
}

TEST(Dropout, MasksAPartOfARowAsItDoesTheWhole) {
  Dropout dropout(0.5F, 7, 3, 1);
  std::vector<float> whole(40, 1);
  std::vector<float> parts(40, 1);
  dropout.apply(5, 0, whole.data(), 40);
  dropout.apply(5, 0, parts.data(), 13);
  dropout.apply(5, 13, &parts[13], 27);
  EXPECT_EQ(parts, whole);
}

} // namespace
