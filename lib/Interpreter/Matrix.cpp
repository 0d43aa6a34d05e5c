#include "te/Interpreter/Matrix.h"

#include "te/Interpreter/Parallel.h"

#include <Eigen/Core>

using namespace mlir::te;
using namespace mlir::te::interpreter;

namespace {

using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Pitch = Eigen::OuterStride<>;

/// Calls `use` with `operand` as a matrix of this shape, however it is stored.
template <class Use>
void withMatrix(Operand operand, int64_t rows, int64_t columns, Use use) {
  using Stored = Eigen::Map<const Matrix, Eigen::Unaligned, Pitch>;
  if (operand.transposed)
    use(Stored(operand.data, columns, rows, Pitch(operand.pitch)).transpose());
  else
    use(Stored(operand.data, rows, columns, Pitch(operand.pitch)));
}

Operand dropRows(Operand operand, int64_t rows) {
  operand.data += operand.transposed ? rows : rows * operand.pitch;
  return operand;
}

} // namespace

void interpreter::addProduct(ProductSize size, Operand a, Operand b, float *result,
                             int64_t resultPitch) {
  if (size.m == 0 || size.n == 0 || size.k == 0)
    return;
  Eigen::Map<Matrix, Eigen::Unaligned, Pitch> sums(result, size.m, size.n, Pitch(resultPitch));
  withMatrix(a, size.m, size.k, [&](const auto &lhs) {
    withMatrix(b, size.n, size.k,
               [&](const auto &rhs) { sums.noalias() += lhs * rhs.transpose(); });
  });
}

void interpreter::addProductInParallel(ProductSize size, Operand a, Operand b, float *result,
                                       int64_t resultPitch) {
  if (size.k == 0)
    return;
  constexpr int64_t kTile = 256;
  int64_t tilesDown = (size.m + kTile - 1) / kTile;
  int64_t tilesAcross = (size.n + kTile - 1) / kTile;
  forEachIndex(tilesDown * tilesAcross, kTile * kTile, [&](int64_t tile) {
    int64_t row = tile / tilesAcross * kTile;
    int64_t column = tile % tilesAcross * kTile;
    addProduct({std::min(kTile, size.m - row), std::min(kTile, size.n - column), size.k},
               dropRows(a, row), dropRows(b, column), result + row * resultPitch + column,
               resultPitch);
  });
}
