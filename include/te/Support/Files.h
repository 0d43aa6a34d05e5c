// Reading and writing the user's files. Each error names its file.

#ifndef TE_SUPPORT_FILES_H
#define TE_SUPPORT_FILES_H

#include "mlir/Support/LLVM.h"
#include "te/Support/Limits.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/MemoryBuffer.h"

namespace mlir::te {

/// Reads a file or a pipe, or standard input if `path` is "-", and gives up after `mostBytes`.
/// Text with the byte order mark of UTF-16 is converted to UTF-8.
llvm::Expected<std::unique_ptr<llvm::MemoryBuffer>>
readFile(StringRef path, int64_t mostBytes = limits::kTextBytes);

/// Finds what can be known beforehand to be wrong with writing `path`, which must be none of the
/// `others` that the command uses.
llvm::Error checkOutputFile(StringRef path, ArrayRef<StringRef> others);

/// Replaces the file at `path` in one step: a failure leaves what was there.
llvm::Error writeFile(StringRef path, StringRef contents);

/// Makes the folders above it too. It may exist.
llvm::Error createFolder(StringRef path);

} // namespace mlir::te

#endif // TE_SUPPORT_FILES_H
