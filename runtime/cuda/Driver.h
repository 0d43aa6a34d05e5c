// The CUDA driver: its functions, the context, and owners for what it hands out.

#ifndef TE_RUNTIME_CUDA_DRIVER_H
#define TE_RUNTIME_CUDA_DRIVER_H

#include "runtime/cuda/DynamicLibrary.h"

#include <cuda.h>

#include <functional>
#include <memory>

namespace te::runtime {

/// A library's handle with the call that destroys it.
template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, std::function<void(Handle)>>;

/// Everything here throws Error.
class Driver {
  static DynamicLibrary open();
  DynamicLibrary library = open();

public:
  /// Adopts the thread's context, or without one makes that of a device current: number `choice`,
  /// counted round the devices that there are. For a green context it adopts the primary one, whose
  /// modules and memory every green context of the device can use, and which outlives them all.
  explicit Driver(int choice = 0);
  Driver(const Driver &) = delete;
  Driver &operator=(const Driver &) = delete;

  void check(CUresult result, const char *call) const {
    if (result != CUDA_SUCCESS)
      report(result, call);
  }

  CUcontext getContext() const { return context; }
  CUdevice getDevice() const { return device; }
  /// The context of `stream`, or the primary one if that is green.
  CUcontext getUnderlyingContext(CUstream stream) const;
  /// Such as 90.
  int getComputeCapability() const;
  int getMultiprocessors() const;
  std::string getDeviceName() const;

  /// What these return must be destroyed before the driver.
  Owned<void *> allocate(size_t bytes) const;
  /// Host memory that the device can write under the same address.
  Owned<void *> allocatePinned(size_t bytes) const;
  /// The waiting blocks of an `urgent` stream start before those of others.
  Owned<CUstream> createStream(bool urgent = false) const;
  Owned<CUevent> createEvent(CUevent_flags flags = CU_EVENT_DEFAULT) const;

  TE_LIBRARY_FUNCTION(cuCtxGetCurrent);
  TE_LIBRARY_FUNCTION(cuCtxGetDevice);
  TE_LIBRARY_FUNCTION(cuCtxGetStreamPriorityRange);
  TE_LIBRARY_FUNCTION(cuCtxPopCurrent);
  TE_LIBRARY_FUNCTION(cuCtxPushCurrent);
  TE_LIBRARY_FUNCTION(cuCtxSetCurrent);
  TE_LIBRARY_FUNCTION(cuCtxSynchronize);
  TE_LIBRARY_FUNCTION(cuDeviceGet);
  TE_LIBRARY_FUNCTION(cuDeviceGetAttribute);
  TE_LIBRARY_FUNCTION(cuDeviceGetCount);
  TE_LIBRARY_FUNCTION(cuDeviceGetName);
  TE_LIBRARY_FUNCTION(cuDevicePrimaryCtxRetain);
  TE_LIBRARY_FUNCTION(cuEventCreate);
  TE_LIBRARY_FUNCTION(cuEventDestroy);
  TE_LIBRARY_FUNCTION(cuEventElapsedTime);
  TE_LIBRARY_FUNCTION(cuEventQuery);
  TE_LIBRARY_FUNCTION(cuEventRecord);
  TE_LIBRARY_FUNCTION(cuEventSynchronize);
  TE_LIBRARY_FUNCTION(cuFuncSetAttribute);
  TE_LIBRARY_FUNCTION(cuGetErrorName);
  TE_LIBRARY_FUNCTION(cuGetErrorString);
  TE_LIBRARY_FUNCTION(cuGraphAddNode);
  TE_LIBRARY_FUNCTION(cuGraphCreate);
  TE_LIBRARY_FUNCTION(cuGraphDestroy);
  TE_LIBRARY_FUNCTION(cuGraphExecDestroy);
  TE_LIBRARY_FUNCTION(cuGraphInstantiateWithFlags);
  TE_LIBRARY_FUNCTION(cuGraphLaunch);
  TE_LIBRARY_FUNCTION(cuInit);
  TE_LIBRARY_FUNCTION(cuLaunchKernelEx);
  TE_LIBRARY_FUNCTION(cuMemAlloc);
  TE_LIBRARY_FUNCTION(cuMemFree);
  TE_LIBRARY_FUNCTION(cuMemFreeHost);
  TE_LIBRARY_FUNCTION(cuMemHostAlloc);
  TE_LIBRARY_FUNCTION(cuMemcpy3DAsync);
  TE_LIBRARY_FUNCTION(cuMemcpyDtoDAsync);
  TE_LIBRARY_FUNCTION(cuMemcpyDtoHAsync);
  TE_LIBRARY_FUNCTION(cuMemcpyHtoDAsync);
  TE_LIBRARY_FUNCTION(cuMemsetD2D8Async);
  TE_LIBRARY_FUNCTION(cuMemsetD32Async);
  TE_LIBRARY_FUNCTION(cuMemsetD8Async);
  TE_LIBRARY_FUNCTION(cuModuleGetFunction);
  TE_LIBRARY_FUNCTION(cuModuleLoadData);
  TE_LIBRARY_FUNCTION(cuModuleUnload);
  TE_LIBRARY_FUNCTION(cuStreamBeginCapture);
  TE_LIBRARY_FUNCTION(cuStreamCreateWithPriority);
  TE_LIBRARY_FUNCTION(cuStreamDestroy);
  TE_LIBRARY_FUNCTION(cuStreamEndCapture);
  TE_LIBRARY_FUNCTION(cuStreamGetCtx_v2);
  TE_LIBRARY_FUNCTION(cuStreamGetGreenCtx);
  TE_LIBRARY_FUNCTION(cuStreamIsCapturing);
  TE_LIBRARY_FUNCTION(cuStreamSynchronize);
  TE_LIBRARY_FUNCTION(cuStreamWaitEvent);
  TE_LIBRARY_FUNCTION(cuTensorMapEncodeTiled);
  TE_LIBRARY_FUNCTION(cuThreadExchangeStreamCaptureMode);

  /// Calls `destroy` in the context, which the thread that drops the last owner may lack.
  void release(const std::function<void()> &destroy) const;

  /// Records what `enqueue` puts on `stream`, without running it.
  Owned<CUgraphExec> capture(CUstream stream, const std::function<void()> &enqueue) const;

private:
  [[noreturn]] void report(CUresult result, const char *call) const;
  std::string describe(CUresult result) const;

  CUcontext context = nullptr;
  CUdevice device = 0;
};

/// Makes the driver's context current for as long as it lives, if another one or none is.
class ContextScope {
public:
  explicit ContextScope(const Driver &driver);
  ContextScope(const ContextScope &) = delete;
  ContextScope &operator=(const ContextScope &) = delete;
  ~ContextScope();

private:
  const Driver &driver;
  bool pushed = false;
};

/// Lets this thread load kernels and allocate while it or another is capturing a graph.
class RelaxedCapture {
public:
  explicit RelaxedCapture(const Driver &driver);
  RelaxedCapture(const RelaxedCapture &) = delete;
  RelaxedCapture &operator=(const RelaxedCapture &) = delete;
  ~RelaxedCapture() { driver.cuThreadExchangeStreamCaptureMode(&mode); }

private:
  const Driver &driver;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
};

inline CUdeviceptr toDevicePointer(const void *pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

} // namespace te::runtime

/// Calls a function of a symbol table, and throws an Error that names it if it fails.
#define TE_CHECKED(table, function, ...) (table).check((table).function(__VA_ARGS__), #function)

#endif // TE_RUNTIME_CUDA_DRIVER_H
