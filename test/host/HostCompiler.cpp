#include "HostCompiler.h"

#include "te/Cuda/Emitter.h"
#include "te/Driver/Compiler.h"
#include "test/host/Toolchain.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Program.h"
#include "llvm/Support/SHA256.h"

#include <map>

using namespace llvm;
using mlir::te::KernelBinary;
using mlir::te::KernelSource;

/// By file name.
using Files = std::map<std::string, std::string>;

static constexpr StringLiteral kMainFile = "kernels.cpp";

/// The device library over the simulator's platform, the kernels, and a file that joins them.
static Expected<Files> gatherFiles(ArrayRef<KernelSource> sources) {
  Files files;
  std::string main;
  // The headers come first, so that a kernel's own includes do nothing inside its namespace.
  for (const mlir::te::DeviceHeader &header : mlir::te::getDeviceHeaders()) {
    files[header.name.str()] = header.text;
    // The GEMM's twin stands for its producer and its consumers too.
    if (!header.name.starts_with("gemm/") || !header.text.contains("namespace te::hopper"))
      main += formatv("#include \"{0}\"\n", header.name);
  }
  for (const char *name : {"core/platform.cuh", "gemm/gemm.cuh", "sm80/mma.cuh", "sm90/hopper.cuh",
                           "sm90/wgmma.cuh", "Simulator.h"}) {
    std::string path = formatv("{0}/{1}", kSourceFolder, sys::path::filename(name));
    auto text = MemoryBuffer::getFile(path);
    if (!text)
      return createFileError(path, text.getError());
    files[name] = (*text)->getBuffer();
  }
  for (const KernelSource &source : sources) {
    files[source.name + ".cu"] = source.text;
    main += formatv("namespace of_{0} {{\n#include \"{0}.cu\"\n}\n"
                    "extern \"C\" [[gnu::visibility(\"default\")]] const te::host::Kernel "
                    "describe_{0} = te::host::describeKernel<of_{0}::{0}>(\"{0}\", "
                    "of_{0}::kSimulatedThreads);\n",
                    source.name);
  }
  files[kMainFile.str()] = main;
  return files;
}

static std::string hashInputs(const Files &files, ArrayRef<StringRef> command) {
  SHA256 hash;
  hash.update(kCompilerVersion + join(command, " "));
  for (const auto &[name, text] : files)
    hash.update(formatv("\n{0} {1}\n{2}", name, text.size(), text).str());
  return toHex(ArrayRef<uint8_t>(hash.final()).take_front(16), /*LowerCase=*/true);
}

/// Builds beside `folder` and then takes its name, so that no process sees half an entry. The
/// sources stay, because the sanitizers' reports name their lines.
static Error build(const Files &files, SmallVector<StringRef> command, const std::string &folder) {
  SmallString<128> draft;
  if (std::error_code error = sys::fs::create_directories(kCacheFolder))
    return createFileError(kCacheFolder, error);
  if (std::error_code error = sys::fs::createUniqueDirectory(folder, draft))
    return createFileError(folder, error);
  for (const auto &[name, text] : files) {
    std::string path = (draft + "/" + name).str();
    if (std::error_code error = sys::fs::create_directories(sys::path::parent_path(path)))
      return createFileError(path, error);
    if (Error error = mlir::te::writeFile(path, text))
      return error;
  }

  std::string input = (draft + "/" + kMainFile).str(), output = (draft + "/kernels.so").str();
  std::string rename = formatv("-ffile-prefix-map={0}={1}", draft, folder);
  command.append({rename, "-I", draft, input, "-o", output});
  if (sys::ExecuteAndWait(command.front(), command) != 0)
    return createStringError(command.front() + " could not compile " + input);

  // Losing the name to another process is as good as taking it.
  std::error_code error = sys::fs::rename(draft, folder);
  if (error && sys::fs::exists(folder))
    error = sys::fs::remove_directories(draft);
  return error ? createFileError(folder, error) : Error::success();
}

Expected<std::vector<KernelBinary>> te::host::HostCompiler::compile(ArrayRef<KernelSource> sources,
                                                                    StringRef target) {
  if (sources.empty())
    return std::vector<KernelBinary>();
  Expected<Files> files = gatherFiles(sources);
  if (!files)
    return files.takeError();

  std::string arch = "-DTE_HOST_ARCH=" + target.drop_until(isDigit).take_while(isDigit).str();
  SmallVector<StringRef> command = {kCompiler, arch};
  StringRef(kFlags).split(command, ' ');
  std::string folder = formatv("{0}/{1}", kCacheFolder, hashInputs(*files, command));
  if (!sys::fs::exists(folder))
    if (Error error = build(*files, command, folder))
      return error;
  return std::vector<KernelBinary>(sources.size(), {folder + "/kernels.so"});
}
