// The envelope of a .tem file, for those who write one and those who read one.

#ifndef TE_RUNTIME_FORMAT_FORMAT_H
#define TE_RUNTIME_FORMAT_FORMAT_H

#include "runtime/schema/artifact_generated.h"

#include <cstdint>
#include <span>
#include <vector>

namespace te::format {

constexpr uint32_t kVersion = 1;

uint64_t computeChecksum(std::span<const uint8_t> program);

/// The bytes of a .tem file around `program`, a finished FlatBuffer whose root is a Program.
std::vector<uint8_t> sealArtifact(std::span<const uint8_t> program);

/// Of `elements` elements that start on a byte.
int64_t getBytes(DataType type, int64_t elements);

inline bool isFp8(DataType type) { return type == DataType::F8E4M3 || type == DataType::F8E5M2; }

/// Whether a GEMM takes it with scales.
inline bool isCode(DataType type) { return isFp8(type) || type == DataType::F4E2M1; }

} // namespace te::format

#endif // TE_RUNTIME_FORMAT_FORMAT_H
