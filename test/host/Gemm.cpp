#include "Gemm.h"

#include "runtime/core/Error.h"
#include "te/Interpreter/Formats.h"
#include "te/Interpreter/Matrix.h"

#include <cstring>

using namespace mlir::te::interpreter;
using te::runtime::fail;
using te::runtime::Frame;
namespace format = te::format;

namespace {

constexpr int64_t kFp8Alignment = 16;

DataType getType(const format::Matrix &matrix) {
  switch (matrix.type()) {
  case format::DataType::F16:
    return DataType::F16;
  case format::DataType::BF16:
    return DataType::BF16;
  case format::DataType::F8E4M3:
    return DataType::F8E4M3;
  case format::DataType::F8E5M2:
    return DataType::F8E5M2;
  default:
    return DataType::F32;
  }
}

int64_t getPitchBytes(const format::Matrix &matrix) {
  return matrix.pitch() * format::getElementBytes(matrix.type());
}

void checkFp8Layout(const format::Gemm &gemm, int64_t n) {
  if (n % kFp8Alignment != 0)
    fail(TE_DEVICE_ERROR, "an FP8 product has ", n, " columns");
  for (const format::Matrix *matrix : {gemm.a(), gemm.b(), gemm.result()})
    if (matrix->data()->offset() % kFp8Alignment != 0 ||
        getPitchBytes(*matrix) % kFp8Alignment != 0)
      fail(TE_DEVICE_ERROR, "a matrix of an FP8 product has rows that are not aligned");
}

void checkBiasType(const format::Gemm &gemm) {
  format::DataType result = gemm.result()->type();
  bool narrowed = format::isFp8(gemm.a()->type()) && result == format::DataType::F32;
  if (gemm.bias()->type() != (narrowed ? format::DataType::BF16 : result))
    fail(TE_DEVICE_ERROR, "the bias has a type that cuBLASLt does not add to this result");
}

/// This file is not instrumented, so it checks its own accesses.
std::byte *getRow(const format::Matrix &matrix, int64_t row, int64_t columns, const Frame &frame) {
  std::span buffer = frame.buffers[matrix.data()->buffer()];
  int64_t start = matrix.data()->offset() + row * getPitchBytes(matrix);
  if (start + columns * format::getElementBytes(matrix.type()) > std::ssize(buffer))
    fail(TE_DEVICE_ERROR, "row ", row, " of a matrix ends beyond its buffer");
  return buffer.data() + start;
}

std::vector<float> read(const format::Matrix &matrix, int64_t rows, int64_t columns,
                        const Frame &frame) {
  std::vector<float> values(rows * columns);
  for (int64_t row = 0; row < rows; ++row)
    widen(getType(matrix), getRow(matrix, row, columns, frame), &values[row * columns], columns);
  return values;
}

struct Factor {
  Factor(const format::Matrix &matrix, int64_t rows, int64_t depth, bool transposed,
         const Frame &frame)
      : values(transposed ? read(matrix, depth, rows, frame) : read(matrix, rows, depth, frame)),
        operand{values.data(), transposed ? rows : depth, transposed} {
    if (matrix.scale_inv())
      std::memcpy(&scale, frame.resolve(matrix.scale_inv()), sizeof scale);
  }

  std::vector<float> values;
  Operand operand;
  float scale = 1;
};

} // namespace

void te::host::runGemm(const format::Gemm &gemm, const Frame &frame) {
  ProductSize size = {frame.sizes[gemm.m()], frame.sizes[gemm.n()], frame.sizes[gemm.k()]};
  if (format::isFp8(gemm.a()->type())) {
    checkFp8Layout(gemm, size.n);
    // As on the GPU, the sum takes in the padding, which must be zeros.
    size.k = (size.k + kFp8Alignment - 1) / kFp8Alignment * kFp8Alignment;
  }

  Factor a(*gemm.a(), size.m, size.k, gemm.a_transposed(), frame);
  Factor b(*gemm.b(), size.n, size.k, gemm.b_transposed(), frame);
  std::vector<float> result(size.m * size.n);
  addProduct(size, a.operand, b.operand, result.data(), size.n);
  for (float &value : result)
    value *= a.scale * b.scale;
  if (gemm.bias()) {
    checkBiasType(gemm);
    std::vector<float> bias = read(*gemm.bias(), 1, size.n, frame);
    for (size_t index = 0; index < result.size(); ++index)
      result[index] += bias[index % size.n];
  }
  for (int64_t row = 0; row < size.m; ++row)
    narrow(getType(*gemm.result()), &result[row * size.n],
           getRow(*gemm.result(), row, size.n, frame), size.n);
}
