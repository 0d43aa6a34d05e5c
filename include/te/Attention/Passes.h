#ifndef TE_ATTENTION_PASSES_H
#define TE_ATTENTION_PASSES_H

#include "dialects/te/Types.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace mlir::te {

/// On an attention op: the kernels that compute it without cuDNN.
constexpr StringLiteral kGenericKernelsAttr = "te_kernel.generic";

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "te/Attention/Passes.h.inc"

} // namespace mlir::te

#endif // TE_ATTENTION_PASSES_H
