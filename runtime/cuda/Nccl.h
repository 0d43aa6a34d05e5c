// NCCL's functions.

#ifndef TE_RUNTIME_CUDA_NCCL_H
#define TE_RUNTIME_CUDA_NCCL_H

#include "runtime/cuda/DynamicLibrary.h"

#include <nccl.h>

#include <atomic>

namespace te::runtime {

/// A table of pointers into a library that stays open, so a copy may outlive the original.
class Nccl {
  static DynamicLibrary open();
  DynamicLibrary library = open();

public:
  /// Any call on a non-blocking communicator may still be in progress, which is no failure.
  void check(ncclResult_t result, const char *call) const;
  /// The outcome of the call on `communicator` that gave `result`, unless `isLost` is set first.
  ncclResult_t await(ncclResult_t result, ncclComm_t communicator,
                     const std::atomic<bool> &isLost = false) const;
  std::string describe(ncclResult_t result) const;

  TE_LIBRARY_FUNCTION(ncclAllGather);
  TE_LIBRARY_FUNCTION(ncclAllReduce);
  TE_LIBRARY_FUNCTION(ncclAlltoAll);
  TE_LIBRARY_FUNCTION(ncclCommAbort);
  TE_LIBRARY_FUNCTION(ncclCommCount);
  TE_LIBRARY_FUNCTION(ncclCommCuDevice);
  TE_LIBRARY_FUNCTION(ncclCommGetAsyncError);
  TE_LIBRARY_FUNCTION(ncclCommInitRankConfig);
  TE_LIBRARY_FUNCTION(ncclCommRevoke);
  TE_LIBRARY_FUNCTION(ncclCommUserRank);
  TE_LIBRARY_FUNCTION(ncclGetErrorString);
  TE_LIBRARY_FUNCTION(ncclGetLastError);
  TE_LIBRARY_FUNCTION(ncclGetUniqueId);
  TE_LIBRARY_FUNCTION(ncclGroupEnd);
  TE_LIBRARY_FUNCTION(ncclGroupStart);
  TE_LIBRARY_FUNCTION(ncclRecv);
  TE_LIBRARY_FUNCTION(ncclReduceScatter);
  TE_LIBRARY_FUNCTION(ncclSend);
};

} // namespace te::runtime

#endif // TE_RUNTIME_CUDA_NCCL_H
