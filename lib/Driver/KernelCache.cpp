// An entry is a checksum of the rest, the registers and the spilled bytes, each as eight bytes,
// and then the image.

#include "KernelCache.h"

#include "te/Support/Files.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/BLAKE3.h"
#include "llvm/Support/Endian.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/xxhash.h"

using namespace mlir;
using namespace mlir::te;

static constexpr size_t kWordBytes = sizeof(uint64_t);

static std::string encodeWord(uint64_t word) {
  std::string bytes(kWordBytes, 0);
  llvm::support::endian::write64le(bytes.data(), word);
  return bytes;
}

static uint64_t consumeWord(StringRef &bytes) {
  uint64_t word = llvm::support::endian::read64le(bytes.data());
  bytes = bytes.drop_front(kWordBytes);
  return word;
}

KernelCache::KernelCache() {
  SmallString<128> path;
  if (const char *chosen = std::getenv("TE_MLIR_CACHE_DIR"); chosen && *chosen)
    directory = chosen;
  else if (llvm::sys::path::cache_directory(path))
    directory = (path + "/te-mlir").str();
}

std::string KernelCache::computeKey(ArrayRef<StringRef> ingredients) {
  llvm::BLAKE3 hash;
  for (StringRef ingredient : ingredients) {
    hash.update(encodeWord(ingredient.size()));
    hash.update(ingredient);
  }
  return llvm::toHex(hash.final(), /*LowerCase=*/true);
}

std::string KernelCache::getPath(StringRef key) const {
  return (directory + "/" + key + ".kernel").str();
}

std::optional<KernelBinary> KernelCache::find(StringRef key) const {
  if (directory.empty())
    return std::nullopt;
  auto file = llvm::MemoryBuffer::getFile(getPath(key), /*IsText=*/false,
                                          /*RequiresNullTerminator=*/false, /*IsVolatile=*/true);
  if (!file || (*file)->getBufferSize() <= 3 * kWordBytes)
    return std::nullopt;
  StringRef bytes = (*file)->getBuffer();
  if (uint64_t checksum = consumeWord(bytes); checksum != llvm::xxh3_64bits(bytes))
    return std::nullopt;
  KernelBinary binary;
  binary.registers = int64_t(consumeWord(bytes));
  binary.spillBytes = int64_t(consumeWord(bytes));
  binary.image = bytes.str();
  return binary;
}

llvm::Error KernelCache::store(StringRef key, const KernelBinary &binary) const {
  if (directory.empty())
    return llvm::createStringError("the user has no cache folder");
  if (llvm::Error error = createFolder(directory))
    return error;
  std::string bytes = encodeWord(binary.registers) + encodeWord(binary.spillBytes) + binary.image;
  // The message would name the entry, and so differ from one kernel to the next.
  if (std::error_code error = llvm::errorToErrorCode(
          writeFile(getPath(key), encodeWord(llvm::xxh3_64bits(bytes)) + bytes)))
    return llvm::createStringError("cannot write in " + directory + ": " + error.message());
  return llvm::Error::success();
}
