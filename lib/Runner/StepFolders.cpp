#include "StepFolders.h"

#include "Errors.h"
#include "te/Support/Files.h"
#include "llvm/Support/Errno.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"

#include <fcntl.h>
#include <filesystem>
#include <unistd.h>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::runner;
namespace fs = llvm::sys::fs;

static llvm::Error check(std::error_code error, StringRef action, StringRef path) {
  return error ? fail("cannot {0} {1}: {2}", action, path, error.message())
               : llvm::Error::success();
}

/// For a file or a folder. Some file systems cannot do it for folders, and say so with EINVAL.
static llvm::Error flushToDisk(const std::string &path) {
  int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  std::error_code error;
  if (descriptor < 0 || (::fsync(descriptor) != 0 && errno != EINVAL))
    error = llvm::errnoAsErrorCode();
  if (descriptor >= 0)
    ::close(descriptor);
  return check(error, "write", path);
}

static llvm::Error removeAll(const std::string &path) {
  std::error_code error;
  std::filesystem::remove_all(path, error);
  return check(error, "delete", path);
}

llvm::Error runner::writeDurably(const Twine &path, function_ref<void(raw_ostream &)> write) {
  std::string name = path.str();
  std::error_code error;
  llvm::raw_fd_ostream stream(name, error, fs::CD_CreateNew);
  if (!error) {
    write(stream);
    stream.close();
    error = stream.error();
    stream.clear_error();
  }
  return error ? check(error, "write", name) : flushToDisk(name);
}

llvm::Expected<StepFolders> StepFolders::open(StringRef root) {
  if (llvm::Error error = createFolder(root))
    return error;
  StepFolders folders;
  folders.root = root.rtrim('/');
  int descriptor = -1;
  if (std::error_code error =
          fs::openFileForWrite(folders.root + "/.lock", descriptor, fs::CD_OpenAlways))
    return check(error, "write in", root);
  folders.lock = std::make_unique<llvm::raw_fd_ostream>(descriptor, /*shouldClose=*/true);
  std::error_code error = fs::tryLockFile(descriptor);
  if (error == std::errc::no_lock_available)
    return fail("cannot lock {0}; is another run saving its checkpoints there?", root);
  if (error)
    return check(error, "lock", root);

  for (fs::directory_iterator entry(root, error), end; !error && entry != end;
       entry.increment(error)) {
    StringRef name = llvm::sys::path::filename(entry->path());
    int64_t step = 0;
    if (name.consume_front("step-") && !name.getAsInteger(10, step) && step > 0 &&
        name == std::to_string(step))
      folders.steps.insert(step);
  }
  if (error)
    return check(error, "read", root);
  if (llvm::Error failure = removeAll(folders.getPartialPath()))
    return failure;
  return folders;
}

std::optional<int64_t> StepFolders::getLast() const {
  return steps.empty() ? std::nullopt : std::optional(*steps.rbegin());
}

std::string StepFolders::getPath(int64_t step) const {
  return root + "/step-" + std::to_string(step);
}

llvm::Error StepFolders::add(int64_t step, function_ref<llvm::Error(StringRef)> fill) {
  std::string partial = getPartialPath(), path = getPath(step);
  auto write = [&]() -> llvm::Error {
    if (llvm::Error error = createFolder(partial))
      return error;
    if (llvm::Error error = fill(partial))
      return error;
    if (llvm::Error error = flushToDisk(partial))
      return error;
    return check(fs::rename(partial, path), "create", path);
  };
  if (llvm::Error error = write()) {
    // The disk may be full.
    llvm::consumeError(removeAll(partial));
    return error;
  }
  steps.insert(step);
  return flushToDisk(root + "/");
}

llvm::Error StepFolders::keepLast(int64_t count) {
  for (; std::ssize(steps) > count; steps.erase(steps.begin())) {
    // No folder is ever half deleted under the name of a step.
    std::string path = getPath(*steps.begin());
    std::error_code error = fs::rename(path, getPartialPath());
    // The user may have moved it away, to keep it.
    if (error && error != std::errc::no_such_file_or_directory)
      return check(error, "delete", path);
    if (llvm::Error failure = removeAll(getPartialPath()))
      return failure;
  }
  return llvm::Error::success();
}
