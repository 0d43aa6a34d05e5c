#include "te/Support/ModelFiles.h"

#include "te/Support/Text.h"
#include "llvm/Support/Endian.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"

#include <set>

using namespace mlir;
using namespace mlir::te;
using llvm::Error;
namespace fs = llvm::sys::fs;

static Error refuse(const Twine &message) {
  return llvm::createStringError(makePrintable(message.str()));
}

static std::string join(StringRef folder, StringRef name) {
  SmallString<128> path = folder;
  llvm::sys::path::append(path, name);
  return path.str().str();
}

/// Empty for a pipe, which can be read only once, and for what cannot be read.
static std::string readStart(StringRef path) {
  constexpr uint64_t kBytes = 64;
  uint64_t size = 0;
  if (path == "-" || !fs::is_regular_file(path) || fs::file_size(path, size))
    return "";
  auto start = llvm::MemoryBuffer::getFileSlice(path, std::min(size, kBytes), /*Offset=*/0);
  return start ? (*start)->getBuffer().str() : "";
}

/// The length of a header, which no text spells, and the brace that opens it.
static bool startsAsSafetensors(StringRef bytes) {
  return bytes.substr(8).starts_with("{") &&
         llvm::support::endian::read64le(bytes.data()) <= uint64_t(limits::kTextBytes);
}

Error te::refuseLfsPointer(StringRef path, StringRef bytes) {
  if (bytes.starts_with("version https://git-lfs"))
    return refuse(path + " is a Git LFS pointer, and not the file that it stands for; run "
                         "`git lfs pull` in its repository");
  return Error::success();
}

Error te::refuseForeignFile(StringRef path, StringRef bytes) {
  if (startsAsSafetensors(bytes))
    return Error::success();
  // torch.save writes a ZIP archive, and used to write a bare pickle.
  if (bytes.starts_with("PK\x03\x04") || bytes.starts_with("\x80\x02\x8A\x0A"))
    return refuse(path + " is a PyTorch checkpoint or another archive, but weights are read only "
                         "from safetensors files; convert it with save_pretrained");
  if (bytes.starts_with("GGUF"))
    return refuse(path + " is a GGUF file, but weights are read only from safetensors files");
  return refuseLfsPointer(path, bytes);
}

std::string te::findProgramFile(StringRef path) {
  return path != "-" && fs::is_directory(path) ? join(path, "config.json") : path.str();
}

llvm::Expected<std::unique_ptr<llvm::MemoryBuffer>> te::readProgramFile(StringRef path,
                                                                        int64_t mostBytes) {
  std::string file = findProgramFile(path), start = readStart(file);
  if (file != path && !fs::exists(file))
    return refuse("cannot read " + path + ": it is a folder without a config.json");
  if (Error error = refuseForeignFile(file, start))
    return error;
  if (startsAsSafetensors(start) || file.ends_with(".safetensors.index.json"))
    return refuse(file + " holds weights, and no program; give the model's folder or its "
                         "config.json. te-run takes weights after --weights");
  return readFile(file, mostBytes);
}

static Error readIndex(StringRef path, WeightFiles &files) {
  auto file = readFile(path);
  if (!file)
    return file.takeError();
  if (Error error = refuseForeignFile(path, (*file)->getBuffer()))
    return error;
  llvm::Expected<llvm::json::Value> index = parseJson((*file)->getBuffer());
  if (!index)
    return refuse(path + " " + llvm::toString(index.takeError()));
  std::map<std::string, std::string> shardsByTensor;
  llvm::json::Path::Root root;
  llvm::json::ObjectMapper fields(*index, root);
  if (!fields || !fields.map("weight_map", shardsByTensor) || shardsByTensor.empty())
    return refuse(path + " is no index of weights: it needs a 'weight_map' from tensors to files");

  auto names = llvm::make_second_range(shardsByTensor);
  for (const std::string &name : std::set<std::string>(names.begin(), names.end())) {
    files.shards.push_back(join(llvm::sys::path::parent_path(path), name));
    if (!fs::exists(files.shards.back()))
      return refuse(path + " lists " + name + ", which is not beside it");
  }
  files.indexes.push_back(path.str());
  return Error::success();
}

Error te::findWeightFiles(StringRef path, WeightFiles &files) {
  if (!fs::is_directory(path)) {
    if (path.ends_with(".json"))
      return readIndex(path, files);
    files.shards.push_back(path.str());
    return Error::success();
  }
  // In the order of transformers. PyTorch's files are found so that they are refused by name.
  for (StringRef name : {"model.safetensors", "model.safetensors.index.json", "pytorch_model.bin",
                         "pytorch_model.bin.index.json"})
    if (std::string file = join(path, name); fs::is_regular_file(file))
      return findWeightFiles(file, files);
  return refuse("the folder " + path +
                " has neither model.safetensors nor model.safetensors.index.json; name the files "
                "after --weights, or give the config.json alone for random weights");
}
