// The definition of every op of the te dialect, as code for the CPU.

#ifndef TE_INTERPRETER_INTERPRETER_H
#define TE_INTERPRETER_INTERPRETER_H

#include "dialects/te/Signature.h"
#include "te/Interpreter/Tensor.h"
#include "llvm/Support/Error.h"

namespace mlir::te::interpreter {

/// The size of each named dimension in one run.
using LiveSizes = DenseMap<StringAttr, int64_t>;

Extents getLiveShape(ArrayRef<Dim> shape, const LiveSizes &sizes);

DataType getDataType(Type elementType);

struct TensorSpec {
  DataType type;
  Extents shape;
};

/// How buffer `part` of an entry value appears in Memory and in files: without padding or swizzle.
/// Block scales are a matrix with a row for each line, or square, of the stored codes and a column
/// for each block along it. 4-bit codes are the stored matrix as U8, two to a byte.
TensorSpec getPartSpec(Type type, unsigned part, const LiveSizes &sizes);

/// Two F4E2M1 elements to a byte, with rows that are padded to whole bytes.
Tensor packNibbles(const Tensor &matrix);
Tensor unpackNibbles(const Tensor &packed, int64_t columns);

/// Emits an error unless `module` consists of entry points that the interpreter can run.
LogicalResult verifyInterpretable(ModuleOp module);

/// What a program keeps between calls of its entry points.
struct Memory {
  /// By the names that getProgramTensors gives, each as getPartSpec describes it.
  TensorMap tensors;
  /// What forward keeps for backward.
  TensorMap saved;
};

} // namespace mlir::te::interpreter

#endif // TE_INTERPRETER_INTERPRETER_H
