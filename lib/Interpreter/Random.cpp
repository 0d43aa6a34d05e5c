#include "te/Interpreter/Random.h"

#include <algorithm>
#include <cmath>

using namespace mlir::te;
using namespace mlir::te::interpreter;

PhiloxWords interpreter::philox(PhiloxWords counter, uint64_t key) {
  auto low = uint32_t(key);
  auto high = uint32_t(key >> 32);
  for (int round = 0; round < 10; ++round) {
    uint64_t first = uint64_t(counter[0]) * 0xD2511F53;
    uint64_t second = uint64_t(counter[2]) * 0xCD9E8D57;
    counter = {uint32_t(second >> 32) ^ counter[1] ^ low, uint32_t(second),
               uint32_t(first >> 32) ^ counter[3] ^ high, uint32_t(first)};
    low += 0x9E3779B9;
    high += 0xBB67AE85;
  }
  return counter;
}

ElementBits::ElementBits(int64_t seed, int64_t offset, uint64_t stream)
    : key(uint64_t(seed) + stream * 0x9E3779B97F4A7C15), offset(offset) {}

uint32_t ElementBits::get(int64_t row, int64_t column) {
  if (std::pair group(row, column / 8); group != drawnFor) {
    words = philox({uint32_t(column / 8), uint32_t(row), uint32_t(offset), uint32_t(offset >> 32)},
                   key);
    drawnFor = group;
  }
  return words[column % 8 / 2] >> (column % 2 * 16) & 0xFFFF;
}

float interpreter::roundStochastically(float value, uint32_t chance) {
  auto getSpacing = [](float magnitude) {
    return magnitude < 2 ? 0.5F : (magnitude < 4 ? 1.0F : 2.0F);
  };
  float raised = std::fma(float(chance) / 256, getSpacing(std::abs(value)), std::abs(value));
  float spacing = getSpacing(raised);
  return std::copysign(std::min(std::floor(raised / spacing) * spacing, 6.0F), value);
}

Dropout::Dropout(float rate, int64_t seed, int64_t offset, uint64_t stream)
    : source(seed, offset, stream), threshold(std::lround(rate * 65536.0)), factor(1 / (1 - rate)) {
}

void Dropout::apply(int64_t row, int64_t first, float *values, int64_t count) const {
  ElementBits bits = source;
  for (int64_t index = 0; index < count; ++index)
    values[index] = bits.get(row, first + index) < threshold ? 0 : values[index] * factor;
}
