#ifndef TE_LIB_PLAN_LEGALIZEGEMMS_H
#define TE_LIB_PLAN_LEGALIZEGEMMS_H

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "te/Target/Target.h"

namespace mlir::te {

/// In bytes: what the libraries' tensor-core kernels ask of pointers and pitches.
constexpr int64_t kLibraryAlignment = 16;

/// Gives each GEMM element types, sizes and scale layouts that cuBLASLt takes. Operands may be left
/// as views that are not aligned.
void legalizeGemms(func::FuncOp entry, const Target &target);

} // namespace mlir::te

#endif // TE_LIB_PLAN_LEGALIZEGEMMS_H
