// What cuBLASLt does with a call, on the CPU.

#ifndef TE_TEST_HOST_GEMM_H
#define TE_TEST_HOST_GEMM_H

#include "runtime/core/Executor.h"

namespace te::host {

/// The `bytes` that lie `offset` beyond `start`. The simulator is not instrumented, so this fails
/// if they leave their buffer.
std::byte *locate(const format::Address &start, int64_t offset, int64_t bytes,
                  const runtime::Frame &frame);

/// Like the library, it refuses codes and scales that are not padded and aligned.
void runGemm(const runtime::GemmCall &call, const runtime::Frame &frame);

} // namespace te::host

#endif // TE_TEST_HOST_GEMM_H
