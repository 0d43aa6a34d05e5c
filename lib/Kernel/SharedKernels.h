// Which kernels a pass may not rewrite for one call.

#ifndef TE_LIB_KERNEL_SHAREDKERNELS_H
#define TE_LIB_KERNEL_SHAREDKERNELS_H

#include "dialects/kernel/Ops.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/ADT/StringSet.h"

namespace mlir::te::kernel {

/// The names of the kernels that have several calls. Only hand-written IR has any.
inline llvm::StringSet<> findSharedKernels(Operation *module) {
  llvm::StringSet<> used, shared;
  for (auto function : module->getRegion(0).getOps<func::FuncOp>())
    for (CallOp call : function.getOps<CallOp>())
      if (!used.insert(call.getCallee()).second)
        shared.insert(call.getCallee());
  return shared;
}

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_SHAREDKERNELS_H
