// Builds the kernel of a generated GEMM, around the tile programs of the kernel that reads its
// product.

#ifndef TE_LIB_KERNEL_GEMM_GEMMKERNEL_H
#define TE_LIB_KERNEL_GEMM_GEMMKERNEL_H

#include "dialects/kernel/Ops.h"

namespace mlir::te::kernel {

/// Why the mainloop cannot compute a legalized GEMM, which may be scaled or grouped, or nothing.
StringRef whyIllegal(Operation *gemm, const ProgramDims &dims, bool mmaSync);

/// A kernel that is in no module yet and has no schedules, and the call that it would have.
struct GemmKernel {
  OwningOpRef<KernelOp> kernel;
  SmallVector<Value> inputs;
  /// The types of the results, and what they stand for. The counter of tiles stands for nothing.
  SmallVector<Type> types;
  SmallVector<Value> originals;
  SmallVector<int64_t> tied, zeroed;

  /// With the tile programs of `reader`, which is null or calls `callee`. The product is stored if
  /// anything else uses it. There is none if those tile programs cannot be an epilogue.
  static std::optional<GemmKernel> build(Operation *gemm, CallOp reader, KernelOp callee,
                                         const ProgramDims &dims, bool mmaSync);
};

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_GEMM_GEMMKERNEL_H
