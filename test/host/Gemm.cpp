// The rules and the scale layouts here follow cuBLAS's documentation, and on purpose share no code
// with the compiler or the runtime.

#include "Gemm.h"

#include "runtime/core/Error.h"
#include "te/Interpreter/Formats.h"
#include "te/Interpreter/Matrix.h"

#include <cmath>
#include <cstring>

using namespace mlir::te::interpreter;
using te::runtime::fail;
using te::runtime::Frame;
using te::runtime::GemmCall;
namespace format = te::format;
using format::ScaleMode;
using te::host::locate;

namespace {

constexpr int64_t kAlignment = 16;

int64_t divideUp(int64_t value, int64_t step) { return (value + step - 1) / step; }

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

void checkCodes(const GemmCall &call) {
  const format::Gemm &gemm = *call.command;
  const ScaleMode mode = gemm.a()->scale_mode();
  const bool fp32Blocks = mode == ScaleMode::Vector128 || mode == ScaleMode::Square128;
  if (call.n % kAlignment != 0 || format::getBytes(gemm.a()->type(), call.k) % kAlignment != 0 ||
      (fp32Blocks && call.m % 8 != 0))
    fail(TE_DEVICE_ERROR, "a product of codes has m = ", call.m, ", n = ", call.n,
         ", k = ", call.k);
  for (auto [matrix, start] : {std::pair(gemm.a(), call.a), std::pair(gemm.b(), call.b),
                               std::pair(gemm.result(), call.result)})
    if (start.offset() % kAlignment != 0 ||
        format::getBytes(matrix->type(), matrix->pitch()) % kAlignment != 0)
      fail(TE_DEVICE_ERROR, "a matrix of a product of codes has rows that are not aligned");
  if (mode == ScaleMode::Vector16 && gemm.result()->type() == format::DataType::F16)
    fail(TE_DEVICE_ERROR, "an FP4 product has an FP16 result");
}

void checkBiasType(const format::Gemm &gemm) {
  format::DataType result = gemm.result()->type();
  bool narrowed = format::isCode(gemm.a()->type()) && result == format::DataType::F32;
  if (gemm.bias()->type() != (narrowed ? format::DataType::BF16 : result))
    fail(TE_DEVICE_ERROR, "the bias has a type that cuBLASLt does not add to this result");
}

std::byte *getRow(const format::Matrix &matrix, const format::Address &start, int64_t row,
                  int64_t columns, const Frame &frame) {
  return locate(start, row * format::getBytes(matrix.type(), matrix.pitch()),
                format::getBytes(matrix.type(), columns), frame);
}

void widenFp4(const std::byte *codes, float *values, int64_t count) {
  constexpr float kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  for (int64_t index = 0; index < count; ++index) {
    int code = std::to_integer<int>(codes[index / 2]) >> (index % 2 * 4);
    values[index] = code & 8 ? -kMagnitudes[code & 7] : kMagnitudes[code & 7];
  }
}

std::vector<float> read(const format::Matrix &matrix, const format::Address &start, int64_t rows,
                        int64_t columns, const Frame &frame) {
  std::vector<float> values(rows * columns);
  for (int64_t row = 0; row < rows; ++row) {
    const std::byte *stored = getRow(matrix, start, row, columns, frame);
    if (matrix.type() == format::DataType::F4E2M1)
      widenFp4(stored, &values[row * columns], columns);
    else
      widen(getType(matrix), stored, &values[row * columns], columns);
  }
  return values;
}

float readFloat(const format::Address &start, int64_t index, const Frame &frame) {
  float value = 0;
  std::memcpy(&value, locate(start, index * 4, 4, frame), 4);
  return value;
}

/// The scales of `rows` rows of `depth` codes.
class BlockScales {
public:
  BlockScales(ScaleMode mode, const format::Address &start, int64_t rows, int64_t depth,
              const Frame &frame)
      : mode(mode), start(start), rows(rows), frame(frame), blocks(divideUp(depth, getLength())) {
    if (start.offset() % kAlignment != 0)
      fail(TE_DEVICE_ERROR, "block scales are not aligned");
  }

  int64_t getLength() const {
    if (mode == ScaleMode::Vector16)
      return 16;
    return mode == ScaleMode::Vector32 ? 32 : 128;
  }

  float get(int64_t row, int64_t block) const {
    if (mode == ScaleMode::Vector128)
      return readFloat(start, block * rows + row, frame);
    if (mode == ScaleMode::Square128)
      return readFloat(start, row / 128 * getPaddedBlocks() + block, frame);

    // Tensor cores take whole tiles, so a NaN in the padding would reach the sum.
    for (int64_t padding = blocks; block == 0 && padding < getPaddedBlocks(); ++padding)
      if (*getSwizzled(row, padding) != std::byte{0})
        fail(TE_DEVICE_ERROR, "the padding of swizzled scales is not zero in row ", row);
    const std::byte *code = getSwizzled(row, block);
    if (mode == ScaleMode::Vector32)
      return *code == std::byte{255} ? NAN : std::ldexp(1.0F, std::to_integer<int>(*code) - 127);
    float value = 0;
    widen(DataType::F8E4M3, code, &value, 1);
    return std::abs(value);
  }

private:
  int64_t getPaddedBlocks() const { return divideUp(blocks, 4) * 4; }

  const std::byte *getSwizzled(int64_t row, int64_t block) const {
    int64_t tile = (block - block % 4 + row / 128 * getPaddedBlocks()) * 128;
    int64_t outer = row % 128;
    return locate(start, tile, 512, frame) + outer % 32 * 16 + outer / 32 * 4 + block % 4;
  }

  ScaleMode mode;
  format::Address start;
  int64_t rows;
  const Frame &frame;
  int64_t blocks;
};

struct Factor {
  Factor(const format::Matrix &matrix, const format::Address &start,
         const std::optional<format::Address> &scales, int64_t rows, int64_t depth, bool transposed,
         const Frame &frame)
      : values(transposed ? read(matrix, start, depth, rows, frame)
                          : read(matrix, start, rows, depth, frame)),
        operand{values.data(), transposed ? rows : depth, transposed} {
    if (!scales)
      return;
    if (matrix.scale_mode() == ScaleMode::Tensor) {
      scale = readFloat(*scales, 0, frame);
      return;
    }
    const BlockScales blocks(matrix.scale_mode(), *scales, rows, depth, frame);
    for (int64_t row = 0; row < rows; ++row)
      for (int64_t first = 0; first < depth; first += blocks.getLength()) {
        const float factor = blocks.get(row, first / blocks.getLength());
        for (int64_t index = first; index < std::min(depth, first + blocks.getLength()); ++index)
          values[row * depth + index] *= factor;
      }
  }

  std::vector<float> values;
  Operand operand;
  float scale = 1;
};

} // namespace

std::byte *te::host::locate(const format::Address &start, int64_t offset, int64_t bytes,
                            const Frame &frame) {
  std::span buffer = frame.buffers[start.buffer()];
  int64_t first = start.offset() + offset;
  if (first + bytes > std::ssize(buffer))
    fail(TE_DEVICE_ERROR, bytes, " bytes from ", first, " leave a buffer of ", buffer.size());
  return buffer.data() + first;
}

void te::host::runGemm(const GemmCall &call, const Frame &frame) {
  const format::Gemm &gemm = *call.command;
  // As on the GPU, the sum takes in the padding of codes, which must be zeros.
  ProductSize size = {call.m, call.n, call.k};
  if (format::isCode(gemm.a()->type()))
    checkCodes(call);

  Factor a(*gemm.a(), call.a, call.aScale, size.m, size.k, gemm.a_transposed(), frame);
  Factor b(*gemm.b(), call.b, call.bScale, size.n, size.k, gemm.b_transposed(), frame);
  std::vector<float> result(size.m * size.n);
  addProduct(size, a.operand, b.operand, result.data(), size.n);
  const float alpha = gemm.alpha() ? readFloat(*gemm.alpha(), 0, frame) : 1;
  for (float &value : result)
    value *= a.scale * b.scale * alpha;
  if (const format::Matrix *matrix = gemm.bias()) {
    checkBiasType(gemm);
    std::vector<float> bias = read(*matrix, *matrix->data(), 1, size.n, frame);
    for (size_t index = 0; index < result.size(); ++index)
      result[index] += bias[index % size.n];
  }
  for (int64_t row = 0; row < size.m; ++row)
    narrow(getType(*gemm.result()), &result[row * size.n],
           getRow(*gemm.result(), call.result, row, size.n, frame), size.n);
}
