// Tensors in host memory.

#ifndef TE_INTERPRETER_TENSOR_H
#define TE_INTERPRETER_TENSOR_H

#include "mlir/Support/LLVM.h"
#include "te/Interpreter/Formats.h"
#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/SmallVector.h"

#include <map>
#include <memory>
#include <string>
#include <vector>

namespace mlir::te::interpreter {

using Bytes = std::vector<std::byte>;
using Floats = std::vector<float>;
using Extents = SmallVector<int64_t, 4>;

int64_t getElementCount(ArrayRef<int64_t> shape);

/// A dense row-major tensor. It is immutable, and copies share their bytes.
class Tensor {
public:
  Tensor(DataType type, ArrayRef<int64_t> shape, Bytes bytes);

  /// Rounds `values` to `type`.
  static Tensor fromFloats(DataType type, ArrayRef<int64_t> shape, ArrayRef<float> values);
  static Tensor fromIntegers(DataType type, ArrayRef<int64_t> shape, ArrayRef<int64_t> values);

  DataType getType() const { return type; }
  ArrayRef<int64_t> getShape() const { return shape; }
  ArrayRef<std::byte> getBytes() const { return *bytes; }
  int64_t getElements() const { return getElementCount(shape); }

  /// The tensor seen as a matrix: all dimensions but the last, and the last.
  int64_t getRows() const { return shape.empty() ? 1 : getElementCount(getShape().drop_back()); }
  int64_t getColumns() const { return shape.empty() ? 1 : shape.back(); }

  Floats toFloats() const;
  std::vector<int64_t> toIntegers() const;

  Tensor reshape(ArrayRef<int64_t> newShape) const;
  /// Dimension `i` of the result is dimension `permutation[i]` of this tensor.
  Tensor transpose(ArrayRef<int64_t> permutation) const;
  Tensor slice(size_t axis, int64_t offset, int64_t length) const;
  static Tensor concat(ArrayRef<Tensor> parts, size_t axis);

private:
  DataType type;
  Extents shape;
  std::shared_ptr<const Bytes> bytes;
};

using TensorMap = std::map<std::string, Tensor, std::less<>>;

/// Such as "bf16[2, 64]".
std::string describe(DataType type, ArrayRef<int64_t> shape);

} // namespace mlir::te::interpreter

#endif // TE_INTERPRETER_TENSOR_H
