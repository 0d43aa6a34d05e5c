// The most that the compiler takes. docs/limits.md states each of these, and a release may only
// raise them.

#ifndef TE_SUPPORT_LIMITS_H
#define TE_SUPPORT_LIMITS_H

#include <cstdint>

namespace mlir::te::limits {

/// Of a tensor at its bounds. Its bytes, their sum over a program and the FLOPs of a product of two
/// tensors then fit in 64 bits.
constexpr int64_t kElements = int64_t(1) << 40;
/// Of one dimension. Kernels and libraries count rows and columns in 32 bits.
constexpr int64_t kExtent = INT32_MAX;
constexpr int64_t kTensorRank = 64;
/// The run-time sizes of a program. Each is a parameter of every kernel.
constexpr int64_t kRunTimeSizes = 64;
/// Groups of rows, or experts.
constexpr int64_t kGroups = 4096;
/// In one group of ranks, and in all groups together.
constexpr int64_t kGroupRanks = 4096, kRanks = 1 << 20;
constexpr int64_t kHistory = 1 << 20;
/// Of one entry point: its ops, and its arguments and results.
constexpr int64_t kOps = 1 << 16, kEntryValues = 1 << 14;
/// The ops and operands that all calls of a program stand for.
constexpr int64_t kInlined = 1 << 21;
/// Of one fused kernel, whose parameters must fit in 32 KiB.
constexpr int64_t kKernelBuffers = 2048;

/// Of IR and JSON, whose parsers recurse, and of calls.
constexpr int64_t kNesting = 200;
/// Of a file of IR or JSON, and of the header of a safetensors file.
constexpr int64_t kTextBytes = 100 << 20;

} // namespace mlir::te::limits

#endif // TE_SUPPORT_LIMITS_H
