// The envelope of a .tem file, for those who write one and those who read one.

#ifndef TE_RUNTIME_FORMAT_FORMAT_H
#define TE_RUNTIME_FORMAT_FORMAT_H

#include "runtime/schema/artifact_generated.h"

#include <cstdint>
#include <span>
#include <vector>

namespace te::format {

constexpr uint32_t kVersion = 2;

constexpr uint32_t kStreams = 8;
/// The stream whose kernels take precedence over those of the others.
constexpr uint32_t kCommunicationStream = 1;

uint64_t computeChecksum(std::span<const uint8_t> program);

/// The bytes of a .tem file around `program`, a finished FlatBuffer whose root is a Program.
std::vector<uint8_t> sealArtifact(std::span<const uint8_t> program);

/// Of `elements` elements that start on a byte.
int64_t getBytes(DataType type, int64_t elements);

inline bool isFp8(DataType type) { return type == DataType::F8E4M3 || type == DataType::F8E5M2; }

/// Whether a GEMM takes it with scales.
inline bool isCode(DataType type) { return isFp8(type) || type == DataType::F4E2M1; }

/// Of a list that may be absent.
template <typename Element>
uint32_t getSize(const flatbuffers::Vector<Element> *list) {
  return list ? list->size() : 0;
}

/// Whether a command only orders others.
inline bool isEvent(const Command &command) {
  return command.action_type() == Action::Signal || command.action_type() == Action::Wait;
}

/// How many chunks each side of a Transfer holds.
struct Chunks {
  int64_t source, target;
};

inline Chunks countChunks(Pattern pattern, int64_t ranks) {
  const bool both = pattern == Pattern::AllToAll;
  return {both || pattern == Pattern::ReduceScatter ? ranks : 1,
          both || pattern == Pattern::AllGather ? ranks : 1};
}

/// How much of a chunk of `transfer` is in use, given the `counts` of its rank.
int64_t countUsedBytes(const Transfer &transfer, std::span<const int32_t> counts);

/// The alignment that `address` has whichever memory the caller gives, on every rank.
int64_t getAlignment(const Entry &entry, const Address &address);

} // namespace te::format

#endif // TE_RUNTIME_FORMAT_FORMAT_H
