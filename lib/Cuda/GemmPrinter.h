#ifndef TE_LIB_CUDA_GEMMPRINTER_H
#define TE_LIB_CUDA_GEMMPRINTER_H

#include "TileProgramPrinter.h"

namespace mlir::te::cuda {

/// The translation unit of a kernel that starts with `gemm`. Its tensor maps follow `parameters`.
std::string printGemmKernel(kernel::MainloopOp gemm, StringRef parameters);

} // namespace mlir::te::cuda

#endif // TE_LIB_CUDA_GEMMPRINTER_H
