// The files of a model's folder, and those that are mistaken for them.

#ifndef TE_SUPPORT_MODELFILES_H
#define TE_SUPPORT_MODELFILES_H

#include "te/Support/Files.h"

namespace mlir::te {

/// The config.json of a folder, and otherwise `path` itself.
std::string findProgramFile(StringRef path);

/// As readFile on that file. A file of weights or a Git LFS pointer is refused as such.
llvm::Expected<std::unique_ptr<llvm::MemoryBuffer>>
readProgramFile(StringRef path, int64_t mostBytes = limits::kTextBytes);

struct WeightFiles {
  std::vector<std::string> shards;
  /// The files that list them.
  std::vector<std::string> indexes;
};

/// Adds the files that `path` stands for, which is a folder, an index or a safetensors file.
llvm::Error findWeightFiles(StringRef path, WeightFiles &files);

/// Fails if `bytes` are the start of a Git LFS pointer.
llvm::Error refuseLfsPointer(StringRef path, StringRef bytes);

/// The same, and also for weights in a format that is not read.
llvm::Error refuseForeignFile(StringRef path, StringRef bytes);

} // namespace mlir::te

#endif // TE_SUPPORT_MODELFILES_H
