// A .tem file in memory.

#ifndef TE_RUNTIME_CORE_ARTIFACT_H
#define TE_RUNTIME_CORE_ARTIFACT_H

#include "runtime/format/Format.h"

#include <memory>

namespace te::runtime {

/// Holds only programs that passed validateProgram, so its users need check no index.
class Artifact {
public:
  static std::shared_ptr<const Artifact> fromBytes(std::span<const uint8_t> file);
  static std::shared_ptr<const Artifact> fromFile(const char *path);

  const format::Program &getProgram() const {
    return *flatbuffers::GetRoot<format::Program>(bytes.data());
  }

private:
  std::vector<uint8_t> bytes;
};

/// Throws unless every index is in range, and every address and matrix lies inside its buffer and
/// every buffer inside its arena or tensor. What a cubin does cannot be checked.
void validateProgram(const format::Program &program);

} // namespace te::runtime

#endif // TE_RUNTIME_CORE_ARTIFACT_H
