// What cuBLASLt does with a Gemm command, on the CPU.

#ifndef TE_TEST_HOST_GEMM_H
#define TE_TEST_HOST_GEMM_H

#include "runtime/core/Executor.h"

namespace te::host {

/// Like the library, it refuses FP8 operands that are not padded and aligned.
void runGemm(const format::Gemm &gemm, const runtime::Frame &frame);

} // namespace te::host

#endif // TE_TEST_HOST_GEMM_H
