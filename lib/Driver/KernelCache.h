#ifndef TE_LIB_DRIVER_KERNELCACHE_H
#define TE_LIB_DRIVER_KERNELCACHE_H

#include "te/Driver/KernelCompiler.h"

#include <optional>

namespace mlir::te {

/// Compiled kernels on disk, one file each. Any number of threads and processes may share it
/// without locks: an entry appears whole or not at all, and all who write it write the same.
class KernelCache {
public:
  /// In $TE_MLIR_CACHE_DIR, or else in the user's cache folder.
  KernelCache();

  /// A key for everything that decides a binary.
  static std::string computeKey(ArrayRef<StringRef> ingredients);

  /// A damaged entry counts as absent.
  std::optional<KernelBinary> find(StringRef key) const;

  llvm::Error store(StringRef key, const KernelBinary &binary) const;

private:
  std::string getPath(StringRef key) const;

  /// Empty if the user has none.
  std::string directory;
};

} // namespace mlir::te

#endif // TE_LIB_DRIVER_KERNELCACHE_H
