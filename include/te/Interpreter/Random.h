// Counter-based random bits, and what te.dropout and stochastic rounding make of them.

#ifndef TE_INTERPRETER_RANDOM_H
#define TE_INTERPRETER_RANDOM_H

#include <array>
#include <cstdint>
#include <utility>

namespace mlir::te::interpreter {

using PhiloxWords = std::array<uint32_t, 4>;

/// Philox4x32-10. The low word of `key` is the first.
PhiloxWords philox(PhiloxWords counter, uint64_t key);

/// Sixteen bits for each element of a matrix, as te.dropout defines them.
class ElementBits {
public:
  ElementBits(int64_t seed, int64_t offset, uint64_t stream);

  /// Quickest along a row, where eight neighbours share one draw.
  uint32_t get(int64_t row, int64_t column);

private:
  uint64_t key;
  uint64_t offset;
  std::pair<int64_t, int64_t> drawnFor{-1, -1};
  PhiloxWords words{};
};

/// The E2M1 value next to `value` that the random byte `chance` picks. A NaN stays one.
float roundStochastically(float value, uint32_t chance);

class Dropout {
public:
  Dropout(float rate, int64_t seed, int64_t offset, uint64_t stream);

  /// Drops and scales `values`, which are the columns [first, first + count) of `row`.
  void apply(int64_t row, int64_t first, float *values, int64_t count) const;

private:
  ElementBits source;
  uint32_t threshold;
  float factor;
};

} // namespace mlir::te::interpreter

#endif // TE_INTERPRETER_RANDOM_H
