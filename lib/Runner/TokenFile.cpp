#include "TokenFile.h"

#include "Errors.h"
#include "te/Support/ModelFiles.h"
#include "llvm/ADT/Sequence.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Endian.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::runner;
using llvm::support::endian::read16le;
using llvm::support::endian::read32le;

/// The header of llm.c has 256 words, which start with one of these, a version and the count.
constexpr uint32_t kNarrowMagic = 20240520, kWideMagic = 20240801;
constexpr size_t kHeaderBytes = 1024, kCountOffset = 8;

/// Without a header almost anything would pass for tokens, so this looks for the usual mistakes.
static llvm::Error checkBareTokens(StringRef path, StringRef bytes) {
  constexpr size_t kSampleBytes = 256;
  if (bytes.starts_with("\x93NUMPY"))
    return fail("{0} is a NumPy file; write its tokens with astype('uint16').tofile", path);
  // Each character would pass for a token.
  if (bytes.starts_with("\xFF\xFE"))
    return fail("{0} is text in UTF-16; tokenize it, and write the tokens as 16-bit integers",
                path);
  if (bytes.size() >= kSampleBytes) {
    StringRef sample = bytes.take_front(kSampleBytes);
    // The high byte of a common token is a control character.
    if (llvm::all_of(sample, [](char byte) { return uint8_t(byte) >= ' ' || llvm::isSpace(byte); }))
      return fail("{0} is text; tokenize it, and write the tokens as 16-bit integers", path);
    // No vocabulary needs more than a few bits of a wider token's high half.
    constexpr uint16_t kLargestHighHalf = 3;
    std::array<uint16_t, 2> largest = {};
    for (size_t index : llvm::seq(kSampleBytes / 2))
      largest[index % 2] = std::max(largest[index % 2], read16le(sample.data() + 2 * index));
    if (largest[0] > kLargestHighHalf && largest[1] <= kLargestHighHalf)
      return fail("{0} seems to have tokens of more than 16 bits, which need the header of llm.c",
                  path);
  }
  if (bytes.size() % 2 != 0)
    return fail("{0} has an odd number of bytes, so it does not hold 16-bit tokens", path);
  return llvm::Error::success();
}

llvm::Expected<TokenFile> TokenFile::open(StringRef path) {
  auto buffer =
      llvm::MemoryBuffer::getFile(path, /*IsText=*/false, /*RequiresNullTerminator=*/false);
  if (!buffer)
    return fail("cannot read {0}: {1}", path, buffer.getError().message());
  TokenFile file;
  file.buffer = std::move(*buffer);
  StringRef bytes = file.tokens = file.buffer->getBuffer();
  if (llvm::Error error = refuseLfsPointer(path, bytes))
    return error;

  uint32_t magic = bytes.size() < sizeof(uint32_t) ? 0 : read32le(bytes.data());
  if (magic != kNarrowMagic && magic != kWideMagic) {
    if (llvm::Error error = checkBareTokens(path, bytes))
      return error;
    return file;
  }
  if (bytes.size() < kHeaderBytes)
    return fail("{0} ends before its header does", path);
  file.width = magic == kWideMagic ? 4 : 2;
  file.tokens = bytes.drop_front(kHeaderBytes);
  if (size_t count = read32le(bytes.data() + kCountOffset);
      file.tokens.size() != count * file.width)
    return fail("{0} has {1} bytes of tokens, but its header promises {2} tokens of {3} bytes",
                path, file.tokens.size(), count, file.width);
  return file;
}

std::vector<int64_t> TokenFile::read(int64_t first, int64_t count) const {
  std::vector<int64_t> values(count);
  for (auto [index, value] : llvm::enumerate(values)) {
    const char *token = tokens.data() + (first + index) * width;
    value = width == 2 ? read16le(token) : read32le(token);
  }
  return values;
}
