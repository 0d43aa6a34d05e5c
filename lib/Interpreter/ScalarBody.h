// Runs a body of scalar ops, one op at a time over a run of elements.

#ifndef TE_LIB_INTERPRETER_SCALARBODY_H
#define TE_LIB_INTERPRETER_SCALARBODY_H

#include "Frame.h"

namespace mlir::te::interpreter {

/// Elements as a body holds them: the bits of FP32 numbers or of integers, with 1 for true.
using Words = std::vector<uint32_t>;

Words toWords(const Tensor &tensor);

/// What the body yields for `count` elements of each argument.
SmallVector<Words> runBody(Block &body, SmallVector<Words> arguments, int64_t count);

} // namespace mlir::te::interpreter

#endif // TE_LIB_INTERPRETER_SCALARBODY_H
