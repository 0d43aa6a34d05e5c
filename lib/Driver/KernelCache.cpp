// An entry is a checksum of the rest and the three figures of a KernelBinary, each as eight bytes,
// and then the image. Its time of modification is that of its last use.

#include "KernelCache.h"

#include "te/Support/Files.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/BLAKE3.h"
#include "llvm/Support/Endian.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/xxhash.h"

#include <utime.h>

using namespace mlir;
using namespace mlir::te;
namespace fs = llvm::sys::fs;

static constexpr size_t kWordBytes = sizeof(uint64_t);
static constexpr StringLiteral kSuffix = ".kernel";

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

/// Reads text such as "500M".
static std::optional<uint64_t> parseBytes(StringRef text) {
  size_t unit = StringRef("KMG").find_insensitive(text.back());
  uint64_t factor = unit == StringRef::npos ? 1 : uint64_t(1024) << 10 * unit, count = 0;
  if (text.drop_back(factor > 1).getAsInteger(10, count))
    return std::nullopt;
  return llvm::SaturatingMultiply(count, factor);
}

/// The folder may hold the user's own files too.
static bool isEntry(StringRef path) {
  StringRef name = llvm::sys::path::filename(path);
  return name.consume_back(kSuffix) && name.size() == size_t(2) * LLVM_BLAKE3_OUT_LEN &&
         llvm::all_of(name, llvm::isHexDigit);
}

llvm::Expected<KernelCache> KernelCache::open() {
  KernelCache cache;
  SmallString<128> path;
  if (const char *chosen = std::getenv("TE_MLIR_CACHE_DIR"); chosen && *chosen)
    cache.directory = chosen;
  else if (llvm::sys::path::cache_directory(path))
    cache.directory = (path + "/te-mlir").str();
  if (const char *size = std::getenv("TE_MLIR_CACHE_SIZE"); size && *size) {
    std::optional<uint64_t> bytes = parseBytes(size);
    if (!bytes)
      return llvm::createStringError(
          "TE_MLIR_CACHE_SIZE takes a whole number of bytes, which may end in K, M or G, not '%s'",
          size);
    cache.mostBytes = *bytes;
  }
  return cache;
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
  return (directory + "/" + key + kSuffix).str();
}

std::optional<KernelBinary> KernelCache::find(StringRef key) const {
  if (directory.empty())
    return std::nullopt;
  auto file = llvm::MemoryBuffer::getFile(getPath(key), /*IsText=*/false,
                                          /*RequiresNullTerminator=*/false, /*IsVolatile=*/true);
  if (!file || (*file)->getBufferSize() <= 4 * kWordBytes)
    return std::nullopt;
  StringRef bytes = (*file)->getBuffer();
  if (uint64_t checksum = consumeWord(bytes); checksum != llvm::xxh3_64bits(bytes))
    return std::nullopt;
  // The time of access would not do, since many file systems do not keep it.
  utime(getPath(key).c_str(), nullptr);
  KernelBinary binary;
  binary.registers = int64_t(consumeWord(bytes));
  binary.spillBytes = int64_t(consumeWord(bytes));
  binary.isSerialized = consumeWord(bytes) != 0;
  binary.image = bytes.str();
  return binary;
}

llvm::Error KernelCache::store(StringRef key, const KernelBinary &binary) const {
  if (directory.empty())
    return llvm::createStringError("the user has no cache folder");
  if (llvm::Error error = createFolder(directory))
    return error;
  std::string bytes = encodeWord(binary.registers) + encodeWord(binary.spillBytes) +
                      encodeWord(binary.isSerialized) + binary.image;
  // The message would name the entry, and so differ from one kernel to the next.
  if (std::error_code error = llvm::errorToErrorCode(
          writeFile(getPath(key), encodeWord(llvm::xxh3_64bits(bytes)) + bytes)))
    return llvm::createStringError("cannot write in " + directory + ": " + error.message());
  return llvm::Error::success();
}

// llvm::pruneCache would abort the caller's process if the folder were deleted meanwhile.
void KernelCache::evict() const {
  struct Entry {
    llvm::sys::TimePoint<> used;
    uint64_t bytes;
    std::string path;
  };
  std::vector<Entry> entries;
  uint64_t total = 0;
  std::error_code error;
  for (fs::directory_iterator file(directory, error), end; file != end && !error;
       file.increment(error)) {
    fs::file_status status;
    if (!isEntry(file->path()) || fs::status(file->path(), status))
      continue;
    entries.push_back({status.getLastModificationTime(), status.getSize(), file->path()});
    total += status.getSize();
  }
  // Processes that evict at the same time pick the same entries.
  llvm::sort(entries, [](const Entry &a, const Entry &b) {
    return std::tie(a.used, a.path) < std::tie(b.used, b.path);
  });
  for (const Entry &entry : entries) {
    if (total <= mostBytes)
      break;
    std::ignore = fs::remove(entry.path);
    total -= entry.bytes;
  }
}
