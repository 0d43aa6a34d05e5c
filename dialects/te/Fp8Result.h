// The port attribute that asks for a result in FP8.

#ifndef TE_DIALECTS_TE_FP8RESULT_H
#define TE_DIALECTS_TE_FP8RESULT_H

#include "mlir/Support/LLVM.h"
#include "llvm/ADT/StringRef.h"

namespace mlir::te {

/// On an output or input of @forward: the layer under whose recipe that output, or that input's
/// gradient, is returned in FP8.
constexpr StringLiteral kFp8ResultAttr = "te.fp8_result";

} // namespace mlir::te

#endif // TE_DIALECTS_TE_FP8RESULT_H
