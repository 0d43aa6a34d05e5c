// The safetensors file format.

#ifndef TE_RUNNER_SAFETENSORS_H
#define TE_RUNNER_SAFETENSORS_H

#include "te/Interpreter/Tensor.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/MemoryBuffer.h"

namespace mlir::te::runner {

/// The one key of a header that names no tensor.
constexpr StringLiteral kMetadataKey = "__metadata__";

/// A file whose header has been checked. A tensor's data is touched only when it is read, so a
/// checkpoint may be large and hold types that no program uses.
class SafetensorsFile {
public:
  static llvm::Expected<SafetensorsFile> open(StringRef path);
  static llvm::Expected<SafetensorsFile> parse(std::unique_ptr<llvm::MemoryBuffer> buffer);

  StringRef getPath() const { return buffer->getBufferIdentifier(); }
  auto getNames() const { return llvm::make_first_range(entries); }
  bool contains(StringRef name) const { return entries.contains(name); }

  llvm::Expected<interpreter::Tensor> read(StringRef name) const;
  /// Empty if the file has no such text.
  StringRef getMetadata(StringRef key) const { return metadata.getString(key).value_or(""); }

private:
  struct Entry {
    std::string type;
    interpreter::Extents shape;
    StringRef data;
  };

  std::unique_ptr<llvm::MemoryBuffer> buffer;
  std::map<std::string, Entry, std::less<>> entries;
  llvm::json::Object metadata;
};

/// Writes a file that holds `tensors`.
void writeSafetensors(raw_ostream &os, const interpreter::TensorMap &tensors,
                      llvm::json::Object metadata = {});

/// The bytes of a file that holds `tensors`.
std::string serializeSafetensors(const interpreter::TensorMap &tensors);

} // namespace mlir::te::runner

#endif // TE_RUNNER_SAFETENSORS_H
