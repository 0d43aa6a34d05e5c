#include "te/Support/Files.h"

#include "llvm/ADT/ScopeExit.h"
#include "llvm/Support/ConvertUTF.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"

using namespace mlir;
namespace fs = llvm::sys::fs;

static std::string convertUtf16(std::string contents) {
  ArrayRef<char> bytes(contents.data(), contents.size());
  std::string converted;
  if (llvm::hasUTF16ByteOrderMark(bytes) && llvm::convertUTF16ToUTF8String(bytes, converted))
    return converted;
  return contents;
}

llvm::Expected<std::unique_ptr<llvm::MemoryBuffer>> te::readFile(StringRef path,
                                                                 int64_t mostBytes) {
  bool isStdin = path == "-";
  StringRef name = isStdin ? "<stdin>" : path;
  auto refuse = [&](const Twine &reason) {
    return llvm::createStringError("cannot read " + name + ": " + reason);
  };
  llvm::Expected<fs::file_t> file =
      isStdin ? fs::getStdinHandle() : fs::openNativeFileForRead(path);
  if (!file)
    return refuse(llvm::toString(file.takeError()));
  llvm::scope_exit close([&] {
    if (!isStdin)
      std::ignore = fs::closeFile(*file);
  });

  std::string contents;
  std::vector<char> chunk(64 << 10);
  while (std::ssize(contents) <= mostBytes) {
    llvm::Expected<size_t> count = fs::readNativeFile(*file, chunk);
    if (!count)
      return refuse(llvm::toString(count.takeError()));
    if (*count == 0)
      return llvm::MemoryBuffer::getMemBufferCopy(convertUtf16(std::move(contents)), name);
    contents.append(chunk.data(), *count);
  }
  return refuse("it is longer than the limit of " + Twine(mostBytes) +
                " bytes; is this the right file?");
}

static std::error_code writeAndClose(int descriptor, StringRef contents) {
  llvm::raw_fd_ostream stream(descriptor, /*shouldClose=*/true);
  stream << contents;
  stream.close();
  std::error_code error = stream.error();
  stream.clear_error();
  return error;
}

// llvm::writeToOutput would install signal handlers in the caller's process, and abort on a full
// disk.
static std::error_code replaceFile(StringRef path, StringRef contents) {
  int descriptor = -1;
  // A device or a pipe cannot be replaced, and a link should lead to the new contents.
  if (fs::exists(path) && !fs::is_regular_file(path)) {
    std::error_code error = fs::openFileForWrite(path, descriptor, fs::CD_OpenExisting);
    return error ? error : writeAndClose(descriptor, contents);
  }
  SmallString<128> destination;
  if (fs::real_path(path, destination))
    destination = path;

  // createUniqueFile would also replace each % in the name of the folder.
  SmallString<16> name;
  fs::createUniquePath(".%%%%%%%%%%%%.tmp", name, /*MakeAbsolute=*/false);
  SmallString<128> temporary = llvm::sys::path::parent_path(destination);
  llvm::sys::path::append(temporary, name);
  if (std::error_code error = fs::openFileForWrite(temporary, descriptor, fs::CD_CreateNew))
    return error;
  // A private file stays private. Not every file system has permissions to set.
  if (llvm::ErrorOr<fs::perms> permissions = fs::getPermissions(destination))
    std::ignore = fs::setPermissions(descriptor, *permissions);
  std::error_code error = writeAndClose(descriptor, contents);
  if (!error)
    error = fs::rename(temporary, destination);
  if (error)
    std::ignore = fs::remove(temporary);
  return error;
}

static bool isSameFile(StringRef lhs, StringRef rhs) {
  auto normalize = [](SmallString<128> path) {
    std::ignore = fs::make_absolute(path);
    llvm::sys::path::remove_dots(path);
    return path;
  };
  if (fs::exists(lhs))
    return fs::is_regular_file(lhs) && fs::equivalent(lhs, rhs);
  return normalize(lhs) == normalize(rhs);
}

llvm::Error te::checkOutputFile(StringRef path, ArrayRef<StringRef> others) {
  auto refuse = [&](const Twine &reason) {
    return llvm::createStringError("cannot write '" + path + "': " + reason);
  };
  if (path.empty() || path == "-" || fs::is_directory(path))
    return refuse("expected the name of a file");
  if (StringRef folder = llvm::sys::path::parent_path(path);
      !folder.empty() && !fs::is_directory(folder))
    return refuse("there is no folder " + folder);
  // A rename would replace a read-only file, and needs leave to write in its folder.
  SmallString<128> real;
  if (fs::real_path(path, real))
    real = path;
  else if (std::error_code error = fs::access(real, fs::AccessMode::Write))
    return refuse(error.message());
  if (!fs::exists(path) || fs::is_regular_file(path)) {
    StringRef folder = llvm::sys::path::parent_path(real);
    if (std::error_code error = fs::access(folder.empty() ? "." : folder, fs::AccessMode::Write))
      return refuse("its folder is not writable: " + error.message());
  }
  for (StringRef other : others)
    if (isSameFile(other, path))
      return refuse("it and '" + other + "' must be different files");
  return llvm::Error::success();
}

llvm::Error te::writeFile(StringRef path, StringRef contents) {
  if (std::error_code error = replaceFile(path, contents))
    return llvm::createStringError(error, "cannot write " + path + ": " + error.message());
  return llvm::Error::success();
}

llvm::Error te::createFolder(StringRef path) {
  if (std::error_code error = fs::create_directories(path))
    return llvm::createStringError("cannot create " + path + ": " + error.message());
  return llvm::Error::success();
}
