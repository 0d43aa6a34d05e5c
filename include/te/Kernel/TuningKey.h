// The keys of a tuning. A program's GEMMs are tuned, and its kernels before any is fused with a
// GEMM or batched. The key of each describes the problem that it solves.

#ifndef TE_KERNEL_TUNINGKEY_H
#define TE_KERNEL_TUNINGKEY_H

#include "mlir/IR/Types.h"
#include "llvm/Support/Error.h"

namespace mlir::te {

/// Such as "bf16[2x4096x768]" or "f8E4M3FN[768x768] columnwise", in reports and in problems.
std::string describeAtBounds(Type type);

inline bool isGemmKey(StringRef key) { return key.starts_with("gemm "); }

/// Whether `settings` are those that a key of its kind can have.
llvm::Error checkSettings(StringRef key, StringRef settings);

} // namespace mlir::te

#endif // TE_KERNEL_TUNINGKEY_H
