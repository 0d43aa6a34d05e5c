// A file of tokens, as nanoGPT and llm.c store them.

#ifndef TE_LIB_RUNNER_TOKENFILE_H
#define TE_LIB_RUNNER_TOKENFILE_H

#include "mlir/Support/LLVM.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/MemoryBuffer.h"

namespace mlir::te::runner {

/// The file is mapped, so it may be larger than memory.
class TokenFile {
public:
  static llvm::Expected<TokenFile> open(StringRef path);

  int64_t size() const { return int64_t(tokens.size() / width); }
  int64_t getBits() const { return int64_t(width) * CHAR_BIT; }
  std::vector<int64_t> read(int64_t first, int64_t count) const;

private:
  std::unique_ptr<llvm::MemoryBuffer> buffer;
  StringRef tokens;
  /// The bytes of a token.
  size_t width = 2;
};

} // namespace mlir::te::runner

#endif // TE_LIB_RUNNER_TOKENFILE_H
