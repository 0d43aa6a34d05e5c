// Cuts the kernel that reads the product of an all-gather's ring into the chunks of its GEMMs.

#ifndef TE_LIB_KERNEL_GEMM_RINGEPILOGUES_H
#define TE_LIB_KERNEL_GEMM_RINGEPILOGUES_H

#include "dialects/kernel/Ops.h"
#include "dialects/te/Ops.h"

namespace mlir::te::kernel {

/// If `reader` can work on the chunks of `product` one at a time, and `isTaken` says that the first
/// GEMM would take such a call as its epilogue, each GEMM gets one in place of `reader`.
void cutEpilogue(AssembleOp product, CallOp reader, SymbolTable &symbols, const ProgramDims &dims,
                 function_ref<bool(CallOp)> isTaken);

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_GEMM_RINGEPILOGUES_H
