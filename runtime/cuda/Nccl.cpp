#include "runtime/cuda/Nccl.h"
#include "runtime/core/Error.h"

#include <thread>

namespace te::runtime {

DynamicLibrary Nccl::open() {
  constexpr int kOldestVersion = NCCL_VERSION(2, 28, 9);
  DynamicLibrary library("libnccl.so.2", "NCCL 2.28.9 or later");
  int version = 0;
  library.lookUp<decltype(::ncclGetVersion)>("ncclGetVersion")(&version);
  if (version < kOldestVersion)
    library.refuse(join(version / 10000, ".", version / 100 % 100, ".", version % 100));
  return library;
}

void Nccl::check(ncclResult_t result, const char *call) const {
  if (result == ncclSuccess || result == ncclInProgress)
    return;
  const std::string reason = describe(result);
  te_code code = result == ncclRemoteError ? TE_PEER_ERROR : TE_DEVICE_ERROR;
  if (result == ncclUnhandledCudaError && reason.find("out of memory") != std::string::npos)
    code = TE_OUT_OF_MEMORY;
  fail(code, call, " failed: ", reason);
}

ncclResult_t Nccl::await(ncclResult_t result, ncclComm_t communicator,
                         const std::atomic<bool> &isLost) const {
  while (result == ncclInProgress && !isLost) {
    std::this_thread::yield();
    if (const ncclResult_t asked = ncclCommGetAsyncError(communicator, &result);
        asked != ncclSuccess)
      return asked;
  }
  return result;
}

std::string Nccl::describe(ncclResult_t result) const {
  const std::string_view detail = ncclGetLastError(nullptr);
  return join(ncclGetErrorString(result), detail.empty() ? "" : ": ", detail);
}

} // namespace te::runtime
