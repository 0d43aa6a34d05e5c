// The roundings of a `quantized` te.attention.

#ifndef TE_LIB_INTERPRETER_QUANTIZEDATTENTION_H
#define TE_LIB_INTERPRETER_QUANTIZEDATTENTION_H

#include "te/Interpreter/Formats.h"
#include "llvm/ADT/ArrayRef.h"

namespace mlir::te::interpreter {

/// One head of one sequence.
struct HeadRows {
  llvm::MutableArrayRef<float> operator[](int64_t token) const {
    return {data + token * pitch, size_t(size)};
  }

  float *data;
  int64_t length, pitch, size;
};

void roundTo(DataType type, llvm::MutableArrayRef<float> values);

/// Each of these replaces its rows by what their codes stand for.
void roundQueries(HeadRows queries);
void roundKeys(HeadRows keys);
void roundValues(HeadRows values);

/// Those of one query. `keysAfter` keys of the sequence follow the last. They are scaled to sum
/// to one again, and the result is what that adds to the log-sum-exp.
float roundProbabilities(llvm::MutableArrayRef<float> probabilities, int64_t keysAfter);

} // namespace mlir::te::interpreter

#endif // TE_LIB_INTERPRETER_QUANTIZEDATTENTION_H
