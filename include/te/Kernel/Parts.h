// The parts of a program that are tuned: its GEMMs, and its kernels before any is fused with a GEMM
// or batched. Each goes by the problem that it solves.

#ifndef TE_KERNEL_PARTS_H
#define TE_KERNEL_PARTS_H

#include "mlir/IR/Types.h"
#include "llvm/Support/Error.h"

namespace mlir::te {

/// Such as "bf16[2x4096x768]" or "f8E4M3FN[768x768] columnwise", in reports and in problems.
std::string describeAtBounds(Type type);

inline bool isGemmPart(StringRef part) { return part.starts_with("gemm "); }

/// Whether `settings` are those that a part of its kind can have.
llvm::Error checkSettings(StringRef part, StringRef settings);

} // namespace mlir::te

#endif // TE_KERNEL_PARTS_H
