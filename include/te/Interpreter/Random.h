// Counter-based random bits, and the mask that te.dropout makes of them.

#ifndef TE_INTERPRETER_RANDOM_H
#define TE_INTERPRETER_RANDOM_H

#include <array>
#include <cstdint>

namespace mlir::te::interpreter {

using PhiloxWords = std::array<uint32_t, 4>;

/// Philox4x32-10. The low word of `key` is the first.
PhiloxWords philox(PhiloxWords counter, uint64_t key);

class Dropout {
public:
  Dropout(float rate, int64_t seed, int64_t offset, uint64_t stream);

  /// Drops and scales `values`, which are the columns [first, first + count) of `row`.
  void apply(int64_t row, int64_t first, float *values, int64_t count) const;

private:
  uint64_t key;
  uint64_t offset;
  uint32_t threshold;
  float factor;
};

} // namespace mlir::te::interpreter

#endif // TE_INTERPRETER_RANDOM_H
