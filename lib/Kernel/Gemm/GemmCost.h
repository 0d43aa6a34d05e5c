// The cost model of generated GEMMs, in cycles of an H100 or H200 at the bounds. It is fitted to
// the Llama blocks of the benchmark, and the measurements stand beside the constants.

#ifndef TE_LIB_KERNEL_GEMM_GEMMCOST_H
#define TE_LIB_KERNEL_GEMM_GEMMCOST_H

#include "dialects/kernel/Ops.h"

namespace mlir::te::kernel {

/// Whether a tile program only stores the product, or has the memory system add it.
bool isCopy(TileProgramOp tileProgram);

bool loadsMatrix(TileProgramOp tileProgram);

/// Roughly the instructions that a tile program takes for each of its elements.
double countInstructions(TileProgramOp tileProgram);

double estimateCycles(KernelOp tiled, const ProgramDims &dims);

/// Whether a tiled kernel without an epilogue is faster than cuBLASLt.
bool beatsLibrary(KernelOp alone, const ProgramDims &dims);

/// Whether it is so short that a call of cuBLASLt would cost the host more than it saves the card.
/// The runtime replays an entry as a graph only if it has no such call.
bool sparesHost(KernelOp alone, const ProgramDims &dims);

/// Whether it is one short wave of tiles. Beside other work that is as fast as cuBLASLt, however
/// many multiprocessors it leaves, and takes the host less than half as long to launch. Generating
/// such weight gradients made gpt2-block 1% faster under `delayed`.
bool suitsSideStream(KernelOp alone, const ProgramDims &dims);

/// Whether a tiled kernel is faster than its `epilogue` after the better of `alone` and cuBLASLt.
bool isWorthFusing(KernelOp fused, KernelOp alone, KernelOp epilogue, const ProgramDims &dims);

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_GEMM_GEMMCOST_H
