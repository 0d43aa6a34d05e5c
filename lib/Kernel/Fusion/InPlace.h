// Results that take the place of an argument of their entry point.

#ifndef TE_LIB_KERNEL_FUSION_INPLACE_H
#define TE_LIB_KERNEL_FUSION_INPLACE_H

#include "dialects/kernel/Ops.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::te::kernel {

/// Ties each result that has the name of an argument to that argument. The kernel that computes it
/// overwrites the argument where nothing can then see a mix of old and new. Otherwise a copy does,
/// once all readers are done.
void updateInPlace(func::FuncOp entry, SymbolTable &symbols, const ProgramDims &dims);

/// The ops that read `value`, itself or through views.
SmallVector<Operation *> getReaders(Value value);

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_FUSION_INPLACE_H
