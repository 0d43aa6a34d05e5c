// The conversions, against known codes and against LLVM's arbitrary-precision floats.

#include "te/Interpreter/Formats.h"
#include "llvm/ADT/APFloat.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <limits>

using namespace mlir::te::interpreter;
using llvm::APFloat;

namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

uint32_t encode(DataType type, float value) {
  uint32_t code = 0;
  narrow(type, &value, reinterpret_cast<std::byte *>(&code), 1);
  return code;
}

float decode(DataType type, uint32_t code) {
  float value = 0;
  widen(type, reinterpret_cast<const std::byte *>(&code), &value, 1);
  return value;
}

TEST(Formats, Fp8Saturates) {
  for (float value : {448.0F, 464.0F, 480.0F, 1e30F, kInfinity}) {
    EXPECT_EQ(encode(DataType::F8E4M3, value), 0x7EU) << value;
    EXPECT_EQ(encode(DataType::F8E4M3, -value), 0xFEU) << value;
  }
  for (float value : {57344.0F, 61440.0F, 1e30F, kInfinity}) {
    EXPECT_EQ(encode(DataType::F8E5M2, value), 0x7BU) << value;
    EXPECT_EQ(encode(DataType::F8E5M2, -value), 0xFBU) << value;
  }
}

TEST(Formats, WiderFormatsOverflowToInfinity) {
  EXPECT_EQ(encode(DataType::F16, 65519.0F), 0x7BFFU);
  EXPECT_EQ(encode(DataType::F16, 65520.0F), 0x7C00U);
  EXPECT_EQ(encode(DataType::F16, -kInfinity), 0xFC00U);
  EXPECT_EQ(encode(DataType::BF16, std::numeric_limits<float>::max()), 0x7F80U);
}

TEST(Formats, EveryNaNHasOneCode) {
  for (float value : {kNaN, -kNaN, std::bit_cast<float>(0x7F800001U)}) {
    EXPECT_EQ(encode(DataType::F8E4M3, value), 0x7FU);
    EXPECT_EQ(encode(DataType::F8E5M2, value), 0x7FU);
    EXPECT_EQ(encode(DataType::F16, value), 0x7FFFU);
    EXPECT_EQ(encode(DataType::BF16, value), 0x7FFFU);
  }
}

TEST(Formats, TiesGoToEven) {
  EXPECT_EQ(decode(DataType::F8E4M3, encode(DataType::F8E4M3, 17)), 16);
  EXPECT_EQ(decode(DataType::F8E4M3, encode(DataType::F8E4M3, 19)), 20);
  EXPECT_EQ(decode(DataType::F8E5M2, encode(DataType::F8E5M2, 9)), 8);
  EXPECT_EQ(decode(DataType::F8E5M2, encode(DataType::F8E5M2, 11)), 12);
}

TEST(Formats, SubnormalsAndSignedZerosSurvive) {
  EXPECT_EQ(encode(DataType::F8E4M3, 0x1p-9F), 0x01U);
  EXPECT_EQ(encode(DataType::F8E4M3, 0x1p-10F), 0x00U);
  EXPECT_EQ(encode(DataType::F8E4M3, -0x1p-10F), 0x80U);
  EXPECT_EQ(encode(DataType::F8E4M3, 0x1.8p-9F), 0x02U);
  EXPECT_EQ(encode(DataType::F8E5M2, 0x1p-16F), 0x01U);
  EXPECT_EQ(encode(DataType::F8E5M2, -0.0F), 0x80U);
  EXPECT_EQ(encode(DataType::F8E5M2, std::numeric_limits<float>::denorm_min()), 0x00U);
}

struct Format {
  DataType type;
  const llvm::fltSemantics &semantics;
};

void PrintTo(const Format &format, std::ostream *os) { *os << getName(format.type); }

class EveryCode : public testing::TestWithParam<Format> {
protected:
  static unsigned getBits() { return 8 * getByteWidth(GetParam().type); }
};

TEST_P(EveryCode, Decodes) {
  auto [type, semantics] = GetParam();
  for (uint32_t code = 0; code < 1U << getBits(); ++code) {
    APFloat expected(semantics, llvm::APInt(getBits(), code));
    if (expected.isNaN())
      ASSERT_TRUE(std::isnan(decode(type, code))) << code;
    else
      ASSERT_TRUE(APFloat(decode(type, code)).bitwiseIsEqual(APFloat(expected.convertToFloat())))
          << code;
  }
}

TEST_P(EveryCode, RoundsAroundItsMidpoint) {
  auto [type, semantics] = GetParam();
  for (uint32_t code = 0; std::isfinite(decode(type, code + 1)); ++code) {
    float low = decode(type, code);
    float middle = low + (decode(type, code + 1) - low) / 2;
    for (float magnitude :
         {low, std::nextafter(middle, 0.0F), middle, std::nextafter(middle, kInfinity)}) {
      for (float value : {magnitude, -magnitude}) {
        APFloat expected(value);
        bool inexact = false;
        expected.convert(semantics, APFloat::rmNearestTiesToEven, &inexact);
        ASSERT_EQ(encode(type, value), expected.bitcastToAPInt().getZExtValue()) << value;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Formats, EveryCode,
                         testing::Values(Format{DataType::F16, APFloat::IEEEhalf()},
                                         Format{DataType::BF16, APFloat::BFloat()},
                                         Format{DataType::F8E4M3, APFloat::Float8E4M3FN()},
                                         Format{DataType::F8E5M2, APFloat::Float8E5M2()}),
                         testing::PrintToStringParamName());

} // namespace
