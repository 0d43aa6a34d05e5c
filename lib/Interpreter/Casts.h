// What the casts share with one another, and with the products of their codes.

#ifndef TE_LIB_INTERPRETER_CASTS_H
#define TE_LIB_INTERPRETER_CASTS_H

#include "Groups.h"

namespace mlir::te::interpreter {

/// The elements of a group of `type`, without the factor of 4-bit codes' amax if `blocksOnly`.
Floats decode(const Quantized &part, QuantizedType type, bool blocksOnly = false);

/// The te.global_scale of 4-bit codes with these amaxes.
float getGlobalScale(float lhs, float rhs);

/// `matrix` after the Hadamard transform of te.block_quantize.
Floats transformHadamard(const Tensor &matrix);

/// The `counts` of a cast.
class Counts {
public:
  /// `result` may be null, and nothing is counted then.
  explicit Counts(Value result) : result(result) {}

  /// The cast made `scaled` of `values`, and then `codes`, of `type`, of those.
  void add(ArrayRef<float> values, ArrayRef<float> scaled, const Tensor &codes, Type type);
  void set(Frame &frame) const;

private:
  Value result;
  std::array<int64_t, kNumCounts> totals{};
};

} // namespace mlir::te::interpreter

#endif // TE_LIB_INTERPRETER_CASTS_H
