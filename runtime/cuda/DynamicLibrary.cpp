#include "runtime/cuda/DynamicLibrary.h"
#include "runtime/core/Error.h"

#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <link.h>
#include <sstream>

namespace te::runtime {
namespace {

constexpr int kMode = RTLD_NOW | RTLD_LOCAL;

void *openFromCudaFolders(const char *soname) {
  std::string folders = "/usr/local/cuda/lib64:" TE_CUDA_LIBRARY_PATH;
  if (const char *home = std::getenv("CUDA_HOME"); home && *home)
    folders = join(home, "/lib64:", home, "/lib:", folders);
  std::istringstream list(folders);
  for (std::string folder; std::getline(list, folder, ':');)
    if (void *handle = dlopen(join(folder, "/", soname).c_str(), kMode))
      return handle;
  return nullptr;
}

/// Whether the process has CUDA 12's runtime, or a wheel's launcher has found NVIDIA's wheel of it.
bool isBesideCuda12() {
  // The wheels of CUDA 13 share one folder of another name.
  const char *folders = std::getenv("LD_LIBRARY_PATH");
  return (folders && std::strstr(folders, "/nvidia/cuda_runtime/lib")) ||
         dlopen("libcudart.so.12", kMode | RTLD_NOLOAD);
}

/// How to get a copy of `file` that serves.
std::string getAdvice(std::string_view file) {
  if (file.find("libcuda.so") != std::string_view::npos)
    return "; install NVIDIA's driver 580 or later";
  // cuDNN and NCCL for CUDA 13 would overwrite the framework's, so the framework has to move.
  if (isBesideCuda12())
    return "; this environment has CUDA 12, so check that nvidia-smi shows driver 580 or later, "
           "and "
           "run `pip install --force-reinstall 'torch>=2.11'`, or for JAX install 'jax[cuda13]' in "
           "a new environment";
#ifdef TE_IN_WHEEL
  return "; run `pip install 'te-mlir[cuda13]'`, or set CUDA_HOME";
#else
  return "; run `make setup`, or set CUDA_HOME";
#endif
}

} // namespace

DynamicLibrary::DynamicLibrary(const char *soname, std::string name)
    : handle(dlopen(soname, kMode)), product(std::move(name)) {
  if (handle)
    return;
  const std::string reason = dlerror();
  handle = openFromCudaFolders(soname);
  if (!handle)
    fail(TE_UNAVAILABLE, product, " is needed, but cannot be loaded: ", reason, getAdvice(soname));
}

std::string DynamicLibrary::getPath() const {
  const link_map *file = nullptr;
  return dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void *>(&file)) == 0 ? file->l_name : "";
}

void DynamicLibrary::refuse(const std::string &found) const {
  const std::string path = getPath();
  // cuBLASLt is refused for faults of single releases, and its callers name the sound ones.
  const bool hasAdvice = path.find("libcublasLt.so") != std::string::npos;
  fail(TE_UNAVAILABLE, product, " is needed, but ", path, " is ", found,
       hasAdvice ? "" : getAdvice(path));
}

void *DynamicLibrary::lookUpAddress(const char *symbol) const {
  void *address = dlsym(handle, symbol);
  if (!address)
    fail(TE_UNAVAILABLE, product, " is needed, but ", getPath(), " lacks ", symbol);
  return address;
}

} // namespace te::runtime
