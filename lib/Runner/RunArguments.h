#ifndef TE_LIB_RUNNER_RUNARGUMENTS_H
#define TE_LIB_RUNNER_RUNARGUMENTS_H

#include "runtime/cuda/Driver.h"
#include "te/runtime.h"
#include "llvm/ADT/ArrayRef.h"

namespace mlir::te::runner {

/// Memory of the device.
struct Allocation {
  ::te::runtime::Owned<void *> data;
  size_t bytes = 0;

  CUdeviceptr getAddress() const { return ::te::runtime::toDevicePointer(data.get()); }
};

inline te_run_args getRunArguments(CUstream stream, llvm::ArrayRef<void *> tensors,
                                   llvm::ArrayRef<int64_t> sizes, const Allocation &saved,
                                   const Allocation &workspace, bool record) {
  return {.struct_size = sizeof(te_run_args),
          .stream = stream,
          .tensors = tensors.data(),
          .num_tensors = tensors.size(),
          .sizes = sizes.data(),
          .num_sizes = sizes.size(),
          .saved = saved.data.get(),
          .saved_bytes = saved.bytes,
          .workspace = workspace.data.get(),
          .workspace_bytes = workspace.bytes,
          .flags = record ? uint32_t(TE_RUN_RECORD) : 0};
}

} // namespace mlir::te::runner

#endif // TE_LIB_RUNNER_RUNARGUMENTS_H
