#include "te/Interpreter/Tensor.h"

#include "te/Interpreter/Parallel.h"
#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/FormatVariadic.h"

#include <cstring>
#include <numeric>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;

int64_t interpreter::getElementCount(ArrayRef<int64_t> shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t(1), std::multiplies<>());
}

std::string interpreter::describe(DataType type, ArrayRef<int64_t> shape) {
  return llvm::formatv("{0}[{1}]", getName(type), llvm::make_range(shape.begin(), shape.end()));
}

Tensor::Tensor(DataType type, ArrayRef<int64_t> shape, Bytes bytes)
    : type(type), shape(shape), bytes(std::make_shared<const Bytes>(std::move(bytes))) {
  assert(int64_t(getBytes().size()) == getElements() * getByteWidth(type));
}

Tensor Tensor::fromFloats(DataType type, ArrayRef<int64_t> shape, ArrayRef<float> values) {
  int64_t width = getByteWidth(type);
  Bytes bytes(values.size() * width);
  forEachRange(int64_t(values.size()), 1, [&](int64_t begin, int64_t end) {
    narrow(type, &values[begin], &bytes[begin * width], end - begin);
  });
  return {type, shape, std::move(bytes)};
}

Floats Tensor::toFloats() const {
  Floats values(getElements());
  forEachRange(getElements(), 1, [&](int64_t begin, int64_t end) {
    widen(type, &getBytes()[begin * getByteWidth(type)], &values[begin], end - begin);
  });
  return values;
}

template <class Integer>
static Bytes packIntegers(ArrayRef<int64_t> values) {
  std::vector<Integer> narrowed(values.begin(), values.end());
  const auto *first = reinterpret_cast<const std::byte *>(narrowed.data());
  return Bytes(first, first + narrowed.size() * sizeof(Integer));
}

template <class Integer>
static std::vector<int64_t> unpackIntegers(ArrayRef<std::byte> bytes) {
  std::vector<Integer> values(bytes.size() / sizeof(Integer));
  llvm::copy(bytes, reinterpret_cast<std::byte *>(values.data()));
  return {values.begin(), values.end()};
}

Tensor Tensor::fromIntegers(DataType type, ArrayRef<int64_t> shape, ArrayRef<int64_t> values) {
  assert(isInteger(type));
  return {type, shape,
          type == DataType::I32 ? packIntegers<int32_t>(values) : packIntegers<int64_t>(values)};
}

std::vector<int64_t> Tensor::toIntegers() const {
  assert(isInteger(type));
  return type == DataType::I32 ? unpackIntegers<int32_t>(getBytes())
                               : unpackIntegers<int64_t>(getBytes());
}

Tensor Tensor::reshape(ArrayRef<int64_t> newShape) const {
  assert(getElementCount(newShape) == getElements());
  Tensor result = *this;
  result.shape.assign(newShape.begin(), newShape.end());
  return result;
}

Tensor Tensor::transpose(ArrayRef<int64_t> permutation) const {
  if (llvm::is_sorted(permutation))
    return *this;
  int64_t width = getByteWidth(type);
  Extents newShape;
  Extents strides;
  for (int64_t axis : permutation) {
    newShape.push_back(shape[axis]);
    strides.push_back(getElementCount(getShape().drop_front(axis + 1)) * width);
  }
  Bytes result(getBytes().size());
  int64_t columns = newShape.back();
  int64_t rows = columns ? getElements() / columns : 0;
  forEachIndex(rows, columns, [&](int64_t row) {
    const std::byte *source = getBytes().data();
    int64_t rest = row;
    for (size_t axis = newShape.size() - 1; axis-- > 0; rest /= newShape[axis])
      source += rest % newShape[axis] * strides[axis];
    std::byte *target = &result[row * columns * width];
    for (int64_t column = 0; column < columns; ++column)
      std::memcpy(target + column * width, source + column * strides.back(), width);
  });
  return {type, newShape, std::move(result)};
}

/// Appends to `result` the range [offset, offset + length) of `axis`, at one index of the axes
/// before it.
static void appendRun(Bytes &result, const Tensor &source, size_t axis, int64_t outer,
                      int64_t offset, int64_t length) {
  ArrayRef<int64_t> shape = source.getShape();
  int64_t stride = getElementCount(shape.drop_front(axis + 1)) * getByteWidth(source.getType());
  llvm::append_range(
      result, source.getBytes().slice((outer * shape[axis] + offset) * stride, length * stride));
}

Tensor Tensor::slice(size_t axis, int64_t offset, int64_t length) const {
  Extents newShape = shape;
  newShape[axis] = length;
  Bytes result;
  result.reserve(getElementCount(newShape) * getByteWidth(type));
  for (int64_t outer : llvm::seq(getElementCount(getShape().take_front(axis))))
    appendRun(result, *this, axis, outer, offset, length);
  return {type, newShape, std::move(result)};
}

Tensor Tensor::concat(ArrayRef<Tensor> parts, size_t axis) {
  DataType type = parts.front().type;
  Extents shape = parts.front().shape;
  for (const Tensor &part : parts.drop_front())
    shape[axis] += part.shape[axis];
  Bytes result;
  result.reserve(getElementCount(shape) * getByteWidth(type));
  for (int64_t outer : llvm::seq(getElementCount(ArrayRef(shape).take_front(axis))))
    for (const Tensor &part : parts)
      appendRun(result, part, axis, outer, 0, part.shape[axis]);
  return {type, shape, std::move(result)};
}
