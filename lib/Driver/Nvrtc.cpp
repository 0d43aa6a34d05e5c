#include "te/Driver/KernelCompiler.h"

#include "KernelCache.h"
#include "runtime/core/Error.h"
#include "runtime/cuda/DynamicLibrary.h"
#include "te/Cuda/Emitter.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Regex.h"
#include "llvm/Support/ThreadPool.h"

#include <atomic>
#include <dlfcn.h>
#include <nvrtc.h>

namespace mlir::te {
namespace {

struct Nvrtc {
  ::te::runtime::DynamicLibrary library{"libnvrtc.so.13", "NVRTC 13"};
  TE_LIBRARY_FUNCTION(nvrtcVersion);
  TE_LIBRARY_FUNCTION(nvrtcGetErrorString);
  TE_LIBRARY_FUNCTION(nvrtcCreateProgram);
  TE_LIBRARY_FUNCTION(nvrtcDestroyProgram);
  TE_LIBRARY_FUNCTION(nvrtcCompileProgram);
  TE_LIBRARY_FUNCTION(nvrtcGetProgramLogSize);
  TE_LIBRARY_FUNCTION(nvrtcGetProgramLog);
  TE_LIBRARY_FUNCTION(nvrtcGetCUBINSize);
  TE_LIBRARY_FUNCTION(nvrtcGetCUBIN);
};

llvm::Expected<Nvrtc> openNvrtc() {
  try {
    return Nvrtc();
  } catch (const ::te::runtime::Error &error) {
    return llvm::createStringError(Twine(error.what()));
  }
}

std::string getVersion(const Nvrtc &nvrtc) {
  int major = 0, minor = 0;
  nvrtc.nvrtcVersion(&major, &minor);
  return llvm::formatv("{0}.{1}", major, minor);
}

/// NVRTC does not report its patch level, so the size of its file stands in for that.
std::string getIdentity(const Nvrtc &nvrtc) {
  uint64_t bytes = 0;
  std::ignore = llvm::sys::fs::file_size(nvrtc.library.getPath(), bytes);
  return getVersion(nvrtc) + " " + std::to_string(bytes);
}

/// NVRTC seeks its second library on the loader's path alone, where a wheel's is not, unless it is
/// open already. If this finds none, NVRTC may still, and reports it otherwise.
void openBuiltins(const Nvrtc &nvrtc) {
  SmallString<128> path(nvrtc.library.getPath());
  llvm::sys::path::remove_filename(path);
  llvm::sys::path::append(path, "libnvrtc-builtins.so." + getVersion(nvrtc));
  dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
}

std::vector<std::string> getFlags(StringRef target) {
  // NVRTC's own cache would start the driver, and leave out the log that has the registers.
  // The stack's limit is the whole process's, and threads that each put it back would race.
  return {"--gpu-architecture=" + target.str(),
          "--std=c++20",
          "--fmad=false",
          "--minimal",
          "--no-cache",
          "--modify-stack-limit=false",
          "--ptxas-options=-v"};
}

/// The first number in `log` that `pattern` captures.
std::optional<int64_t> findFigure(StringRef log, StringRef pattern) {
  SmallVector<StringRef, 2> groups;
  int64_t figure = 0;
  if (!llvm::Regex(pattern).match(log, &groups) || groups[1].getAsInteger(10, figure))
    return std::nullopt;
  return figure;
}

/// All that `source` includes, directly or not. NVRTC gets no others, so none can change a kernel.
SmallVector<DeviceHeader> findHeaders(const KernelSource &source) {
  SmallVector<DeviceHeader> found, others(getDeviceHeaders());
  for (size_t next = 0; next <= found.size(); ++next) {
    StringRef text = next == 0 ? StringRef(source.text) : found[next - 1].text;
    while (!(text = text.split("#include \"").second).empty()) {
      auto *header = llvm::find_if(
          others, [&](const DeviceHeader &each) { return each.name == text.split('"').first; });
      if (header != others.end()) {
        found.push_back(*header);
        others.erase(header);
      }
    }
  }
  return found;
}

llvm::Expected<KernelBinary> compileKernel(const Nvrtc &nvrtc, const KernelSource &source,
                                           ArrayRef<std::string> flags) {
  std::string log;
  auto fail = [&](StringRef reason) {
    return llvm::createStringError("NVRTC cannot compile kernel " + source.name + ": " + reason +
                                   "\n" + StringRef(log).rtrim('\0').rtrim());
  };

  SmallVector<std::string> names;
  SmallVector<const char *> texts;
  for (const DeviceHeader &header : findHeaders(source)) {
    names.push_back(header.name.str());
    texts.push_back(header.text.data()); // NOLINT(bugprone-suspicious-stringview-data-usage)
  }
  auto toPointers = [](ArrayRef<std::string> strings) {
    return llvm::map_to_vector(strings, [](const std::string &text) { return text.c_str(); });
  };
  nvrtcProgram program = nullptr;
  nvrtcResult status =
      nvrtc.nvrtcCreateProgram(&program, source.text.c_str(), (source.name + ".cu").c_str(),
                               int(texts.size()), texts.data(), toPointers(names).data());
  if (status != NVRTC_SUCCESS)
    return fail(nvrtc.nvrtcGetErrorString(status));
  llvm::scope_exit destroy([&] { nvrtc.nvrtcDestroyProgram(&program); });
  auto fetch = [&](auto getSize, auto getBytes, std::string &bytes) {
    size_t size = 0;
    nvrtcResult result = getSize(program, &size);
    bytes.resize(size);
    return result == NVRTC_SUCCESS ? getBytes(program, bytes.data()) : result;
  };

  KernelBinary binary;
  status = nvrtc.nvrtcCompileProgram(program, int(flags.size()), toPointers(flags).data());
  fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, log);
  if (status == NVRTC_SUCCESS)
    status = fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, binary.image);
  if (status != NVRTC_SUCCESS)
    return fail(nvrtc.nvrtcGetErrorString(status));

  // Functions that are not inlined have figures of their own, around those of the kernel.
  StringRef figures = StringRef(log).split("Function properties for " + source.name + "\n").second;
  std::optional<int64_t> registers = findFigure(figures, "Used ([0-9]+) registers");
  std::optional<int64_t> spills = findFigure(figures, "([0-9]+) bytes spill stores");
  if (!registers || !spills)
    return fail("its log does not say how many registers are used");
  binary.registers = *registers;
  binary.spillBytes = *spills;
  binary.isSerialized = StringRef(log).contains("wgmma.mma_async instructions are serialized");
  return binary;
}

class NvrtcCompiler : public KernelCompiler {
public:
  llvm::Expected<std::vector<KernelBinary>> compile(ArrayRef<KernelSource> sources,
                                                    StringRef target) override {
    std::vector<KernelBinary> binaries(sources.size());
    if (sources.empty())
      return binaries;
    llvm::Expected<Nvrtc> nvrtc = openNvrtc();
    if (!nvrtc)
      return nvrtc.takeError();
    openBuiltins(*nvrtc);
    llvm::Expected<KernelCache> cache = KernelCache::open();
    if (!cache)
      return cache.takeError();

    std::vector<std::string> flags = getFlags(target);
    std::string identity = getIdentity(*nvrtc);
    SmallVector<StringRef> shared = {identity};
    llvm::append_range(shared, flags);

    std::vector<std::string> errors(sources.size());
    std::atomic<bool> hasStored = false;
    auto obtain = [&](size_t index) {
      const KernelSource &source = sources[index];
      SmallVector<StringRef> parts = shared;
      parts.append({source.name, source.text});
      for (const DeviceHeader &header : findHeaders(source))
        parts.append({header.name, header.text});
      std::string key = KernelCache::computeKey(parts);
      if (std::optional<KernelBinary> cached = cache->find(key)) {
        binaries[index] = std::move(*cached);
      } else if (llvm::Error error =
                     compileKernel(*nvrtc, source, flags).moveInto(binaries[index])) {
        errors[index] = llvm::toString(std::move(error));
      } else if (llvm::Error unstored = cache->store(key, binaries[index])) {
        binaries[index].remark = "kernels are not cached: " + llvm::toString(std::move(unstored)) +
                                 "; set TE_MLIR_CACHE_DIR to a writable folder";
      } else {
        hasStored = true;
      }
    };

    // The longest go first, so that the threads finish together.
    auto order = llvm::to_vector(llvm::seq(sources.size()));
    llvm::sort(order, [&](size_t lhs, size_t rhs) {
      return sources[lhs].text.size() > sources[rhs].text.size();
    });
    llvm::DefaultThreadPool threads;
    for (size_t index : order)
      threads.async(obtain, index);
    threads.wait();
    if (hasStored)
      cache->evict();

    for (const std::string &error : errors)
      if (!error.empty())
        return llvm::createStringError(error);
    return binaries;
  }
};

} // namespace

std::unique_ptr<KernelCompiler> createNvrtcCompiler() { return std::make_unique<NvrtcCompiler>(); }

} // namespace mlir::te
