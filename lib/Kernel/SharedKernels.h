// Which kernels a pass may not rewrite for one call.

#ifndef TE_LIB_KERNEL_SHAREDKERNELS_H
#define TE_LIB_KERNEL_SHAREDKERNELS_H

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/SymbolTable.h"
#include "llvm/ADT/StringSet.h"

namespace mlir::te::kernel {

/// The names of the kernels that have several uses. Only hand-written IR has any.
inline llvm::StringSet<> findSharedKernels(Operation *module) {
  llvm::StringSet<> used, shared;
  for (auto function : module->getRegion(0).getOps<func::FuncOp>())
    if (auto uses = SymbolTable::getSymbolUses(function))
      for (const SymbolTable::SymbolUse &use : *uses)
        if (StringRef name = use.getSymbolRef().getRootReference(); !used.insert(name).second)
          shared.insert(name);
  return shared;
}

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_SHAREDKERNELS_H
