// Twins of ldmatrix and mma.sync.

#include "AsyncUnits.h"
#include "Simulator.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>

using namespace te::host;

static int getBits(Format format) {
  return format <= Format::F16 ? 16 : format == Format::E2M1 ? 4 : 8;
}

static float decode(Format format, unsigned code) {
  switch (format) {
  case Format::BF16:
    return std::bit_cast<float>(code << 16);
  case Format::E5M2:
    return decodeF16(code << 8);
  case Format::E4M3:
    return (code & 0x7F) == 0x7F ? NAN : 256 * decodeF16((code & 0x80) << 8 | (code & 0x7F) << 7);
  case Format::E2M1:
    return std::array{0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F}[code & 7] *
           (code & 8 ? -1.0F : 1.0F);
  default:
    return decodeF16(code);
  }
}

static double decodeScale(Format codes, unsigned scales, int block) {
  if (codes == Format::E2M1)
    return decode(Format::E4M3, scales >> 8 * block & 0x7F);
  return (scales & 0xFF) == 0xFF ? NAN : std::ldexp(1.0, int(scales & 0xFF) - 127);
}

namespace {
/// A row of `a` or a column of `b`.
struct Line {
  std::array<float, 64> terms;
  unsigned scales;

  void place(Format format, int position, unsigned word) {
    const int bits = getBits(format), count = 32 / bits;
    for (int index = 0; index < count; ++index)
      terms[position * count + index] = decode(format, word >> index * bits & ((1U << bits) - 1));
  }
};
} // namespace

void te::host::loadMatrices(unsigned *pairs, unsigned address, bool transposes, Site site) {
  if (address % 16 != 0 || address + 16 > getSharedBytes())
    fail("ldmatrix reads a row at byte " + std::to_string(address));
  const unsigned *rows = exchangeInWarp(address, site);
  const int group = getThreadIndex() % kWarpSize / 4, place = getThreadIndex() % 4;
  for (int matrix = 0; matrix < 4; ++matrix, rows += 8) {
    std::array<unsigned short, 2> pair{};
    for (int half = 0; half < 2; ++half) {
      const int along = 2 * place + half;
      const unsigned byte = transposes ? rows[along] + 2 * group : rows[group] + 2 * along;
      std::memcpy(&pair[half], getSharedMemory() + byte, 2);
    }
    pairs[matrix] = std::bit_cast<unsigned>(pair);
  }
}

void te::host::multiplyInWarp(float *sums, WarpOperand a, WarpOperand b, Site site) {
  // No other warp runs between the two exchanges.
  static std::array<Line, 16> rows;
  static std::array<Line, 8> columns;
  const int group = getThreadIndex() % kWarpSize / 4, place = getThreadIndex() % 4;
  for (int word = 0; word < 4; ++word)
    rows[group + word % 2 * 8].place(a.format, word / 2 * 4 + place, a.words[word]);
  for (int word = 0; word < 2; ++word)
    columns[group].place(b.format, word * 4 + place, b.words[word]);
  if (a.scales && place < 2)
    rows[group + 8 * place].scales = *a.scales;
  if (b.scales && place == 0)
    columns[group].scales = *b.scales;
  exchangeInWarp(0, site);

  const int terms = 256 / getBits(a.format), length = a.format == Format::E2M1 ? 16 : terms;
  for (int index = 0; index < 4; ++index) {
    const Line &row = rows[group + index / 2 * 8], &column = columns[2 * place + index % 2];
    double sum = sums[index];
    for (int first = 0; first < terms; first += length) {
      const double scale = a.scales ? decodeScale(a.format, row.scales, first / length) *
                                          decodeScale(b.format, column.scales, first / length)
                                    : 1;
      sum += scale * dot(&row.terms[first], &column.terms[first], length);
    }
    sums[index] = float(sum);
  }
  exchangeInWarp(0, site);
}
