// What the compiler must know of cuBLASLt and cuDNN to plan for them without a GPU.

#ifndef TE_RUNTIME_FORMAT_LIBRARIES_H
#define TE_RUNTIME_FORMAT_LIBRARIES_H

#include "runtime/format/Format.h"

#include <cstdint>
#include <optional>
#include <string>

namespace te::format {

/// In bytes: the alignment of a library's scratch memory, and that of a matrix and its rows.
constexpr int64_t kScratchAlignment = 256;
constexpr int64_t kMatrixAlignment = 16;

/// The length to which rows of codes are filled with zeros, and over which a GEMM sums. Other types
/// keep their length.
int64_t padCodes(DataType type, int64_t length);

/// The rows of codes under one row of square blocks, or of tiles of swizzled scales.
constexpr int64_t kScaleTileRows = 128;
/// Under FP32 block scales, cuBLASLt takes rows in multiples of this.
constexpr int64_t kBlockGemmRows = 8;

inline bool hasFp32Blocks(ScaleMode mode) {
  return mode == ScaleMode::Vector128 || mode == ScaleMode::Square128;
}

int64_t getScaleEntryBytes(ScaleMode mode);

/// The entries, padding included, that cuBLASLt reads for a matrix of codes.
int64_t countScales(ScaleMode mode, int64_t rows, int64_t columns);

/// Why cuBLASLt cannot multiply codes that are scaled in these ways, if so. The reason reads on
/// from the name of the target.
std::optional<std::string> whyCublasRefuses(ScaleMode a, ScaleMode b, int computeCapability);

/// The parts of Gemm.staging, as offsets in bytes. None shrinks as a size grows.
struct GemmStaging {
  GemmStaging(int64_t m, int64_t n, int64_t k, int64_t resultPitchBytes);

  int64_t aScales = 0;
  int64_t bScales;
  int64_t lastRows;
  int64_t end;
};

/// What cuBLASLt's documentation recommends.
int64_t getGemmScratchBytes(int computeCapability);

/// An attention op, with its sizes at the bounds. See the table Attention in the schema.
struct AttentionProblem {
  /// FP16 or BF16, not FP32.
  bool sixteenBit = true;
  int64_t batch = 0;
  int64_t queryLength = 0;
  int64_t keyLength = 0;
  int64_t heads = 0;
  int64_t kvHeads = 0;
  int64_t headDim = 0;
  int64_t valueDim = 0;
  int64_t windowLeft = -1;
  int64_t windowRight = -1;
  bool bottomRight = false;
  bool dropout = false;
  /// Asked of the backward pass. Give the forward pass the same value.
  bool deterministic = false;

  bool operator==(const AttentionProblem &) const = default;
};

/// Why cuDNN cannot run `problem` at any size, if so. One answer holds for both passes, which must
/// agree on the dropout mask. The matrices must also have kMatrixAlignment.
std::optional<std::string> whyCudnnRefuses(const AttentionProblem &problem, int computeCapability);

/// Enough for cuDNN at these sizes and smaller ones, and never less than log_sum_exp takes.
int64_t getAttentionScratchBytes(const AttentionProblem &problem, bool backward);

} // namespace te::format

#endif // TE_RUNTIME_FORMAT_LIBRARIES_H
