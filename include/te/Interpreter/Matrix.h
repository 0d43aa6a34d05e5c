// FP32 matrix products on the CPU.

#ifndef TE_INTERPRETER_MATRIX_H
#define TE_INTERPRETER_MATRIX_H

#include <cstdint>

namespace mlir::te::interpreter {

/// A row-major matrix whose rows are `pitch` elements apart.
struct Operand {
  const float *data;
  int64_t pitch;
  bool transposed = false;
};

struct ProductSize {
  int64_t m, n, k;
};

/// result[m, n] += sum over k of a[m, k] * b[n, k]. A transposed operand is stored as [k, m] or
/// [k, n].
void addProduct(ProductSize size, Operand a, Operand b, float *result, int64_t resultPitch);

/// The same on all cores. The result does not depend on their number.
void addProductInParallel(ProductSize size, Operand a, Operand b, float *result,
                          int64_t resultPitch);

} // namespace mlir::te::interpreter

#endif // TE_INTERPRETER_MATRIX_H
