// Any file is read as tokens and as an index of weights, or is refused in one line.

#include "lib/Runner/TokenFile.h"
#include "te/Support/ModelFiles.h"
#include "test/fuzz/Require.h"
#include "llvm/Support/FileSystem.h"

using namespace mlir;
using namespace mlir::te;
using ::te::test::require;
namespace fs = llvm::sys::fs;

namespace {
/// It has one shard, so that an index can be right.
struct Folder {
  Folder() {
    require(!fs::createUniqueDirectory("te-fuzz", path), "there is a folder for temporary files");
    llvm::cantFail(writeFile((path + "/shard").str(), ""));
  }
  ~Folder() { std::ignore = fs::remove_directories(path); }

  SmallString<128> path;
};
} // namespace

static bool isRefused(llvm::Error error) {
  if (!error)
    return false;
  std::string message = llvm::toString(std::move(error));
  require(!message.empty() && message.find('\n') == std::string::npos, "a refusal is one line");
  return true;
}

static void readTokens(StringRef path, StringRef bytes) {
  llvm::Expected<runner::TokenFile> file = runner::TokenFile::open(path);
  if (isRefused(file.takeError()))
    return;
  std::string written;
  for (int64_t token : file->read(0, file->size()))
    for (int64_t bit = 0; bit < file->getBits(); bit += CHAR_BIT)
      written += char(token >> bit);
  constexpr size_t kHeaderBytes = 1024;
  require(written == bytes || written == bytes.substr(kHeaderBytes),
          "the tokens are all of the file but its header");
}

static void readIndex(StringRef folder) {
  WeightFiles files;
  if (!isRefused(findWeightFiles(folder, files)))
    require(!files.shards.empty() &&
                llvm::all_of(files.shards, [](StringRef shard) { return fs::exists(shard); }),
            "an index leads to files");
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  static const Folder folder;
  StringRef bytes(reinterpret_cast<const char *>(data), size);
  std::string path = (folder.path + "/model.safetensors.index.json").str();
  llvm::cantFail(writeFile(path, bytes));
  readTokens(path, bytes);
  readIndex(folder.path);
  return 0;
}
