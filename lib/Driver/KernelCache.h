#ifndef TE_LIB_DRIVER_KERNELCACHE_H
#define TE_LIB_DRIVER_KERNELCACHE_H

#include "te/Driver/KernelCompiler.h"

#include <optional>

namespace mlir::te {

/// Compiled kernels on disk, one file each. Any number of threads and processes may share it
/// without locks: an entry appears whole or not at all, all who write it write the same, and one
/// that is evicted stays readable for whoever has opened it.
class KernelCache {
public:
  /// In $TE_MLIR_CACHE_DIR, or else in the user's cache folder. Fails for a bad
  /// $TE_MLIR_CACHE_SIZE.
  static llvm::Expected<KernelCache> open();

  /// A key for everything that decides a binary.
  static std::string computeKey(ArrayRef<StringRef> ingredients);

  /// A damaged entry counts as absent.
  std::optional<KernelBinary> find(StringRef key) const;

  llvm::Error store(StringRef key, const KernelBinary &binary) const;

  /// Deletes the entries that were used longest ago, until the others are within the limit.
  void evict() const;

private:
  KernelCache() = default;

  std::string getPath(StringRef key) const;

  /// Empty if the user has none.
  std::string directory;
  uint64_t mostBytes = uint64_t(1) << 30;
};

} // namespace mlir::te

#endif // TE_LIB_DRIVER_KERNELCACHE_H
