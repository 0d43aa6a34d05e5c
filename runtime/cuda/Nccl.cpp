#include "runtime/cuda/Nccl.h"
#include "runtime/core/Error.h"

namespace te::runtime {

DynamicLibrary Nccl::open() {
  constexpr int kOldestVersion = NCCL_VERSION(2, 28, 9);
  constexpr const char *kProduct = "NCCL 2.28.9 or later";
  DynamicLibrary library("libnccl.so.2", kProduct);
  int version = 0;
  library.lookUp<decltype(::ncclGetVersion)>("ncclGetVersion")(&version);
  if (version < kOldestVersion)
    fail(TE_UNAVAILABLE, kProduct, " is needed, but the installed one is ", version / 10000, ".",
         version / 100 % 100, ".", version % 100);
  return library;
}

void Nccl::check(ncclResult_t result, const char *call) const {
  if (result != ncclSuccess)
    fail(result == ncclRemoteError ? TE_PEER_ERROR : TE_DEVICE_ERROR, call,
         " failed: ", describe(result));
}

std::string Nccl::describe(ncclResult_t result) const {
  const std::string_view detail = ncclGetLastError(nullptr);
  return join(ncclGetErrorString(result), detail.empty() ? "" : ": ", detail);
}

} // namespace te::runtime
