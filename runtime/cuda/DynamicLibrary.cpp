#include "runtime/cuda/DynamicLibrary.h"
#include "runtime/core/Error.h"

#include <cstdlib>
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

} // namespace

DynamicLibrary::DynamicLibrary(const char *soname, std::string name)
    : handle(dlopen(soname, kMode)), product(std::move(name)) {
  if (handle)
    return;
  const std::string reason = dlerror();
  handle = openFromCudaFolders(soname);
  if (!handle)
    fail(TE_UNAVAILABLE, product, " is needed, but cannot be loaded: ", reason);
}

std::string DynamicLibrary::getPath() const {
  const link_map *file = nullptr;
  return dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void *>(&file)) == 0 ? file->l_name : "";
}

void DynamicLibrary::refuse(const std::string &found) const {
  fail(TE_UNAVAILABLE, product, " is needed, but ", getPath(), " is ", found);
}

void *DynamicLibrary::lookUpAddress(const char *symbol) const {
  void *address = dlsym(handle, symbol);
  if (!address)
    fail(TE_UNAVAILABLE, product, " is needed, but ", getPath(), " lacks ", symbol);
  return address;
}

} // namespace te::runtime
