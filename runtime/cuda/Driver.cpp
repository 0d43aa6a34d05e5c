#include "runtime/cuda/Driver.h"
#include "runtime/core/Error.h"

#include <algorithm>
#include <array>

namespace te::runtime {

DynamicLibrary Driver::open() {
  constexpr int kOldestVersion = 13000;
  DynamicLibrary library("libcuda.so.1", "an NVIDIA driver for CUDA 13");
  int version = 0;
  // It fails in the toolkit's stub, which cuInit then names.
  if (library.lookUp<decltype(::cuDriverGetVersion)>("cuDriverGetVersion")(&version) ==
          CUDA_SUCCESS &&
      version < kOldestVersion)
    library.refuse(join("for CUDA ", version / 1000, ".", version % 1000 / 10));
  return library;
}

Driver::Driver(int choice) {
  if (const CUresult result = cuInit(0); result != CUDA_SUCCESS)
    fail(result == CUDA_ERROR_OUT_OF_MEMORY ? TE_OUT_OF_MEMORY : TE_UNAVAILABLE,
         "no usable GPU: ", describe(result));

  TE_CHECKED(*this, cuCtxGetCurrent, &context);
  if (!context) {
    // As with the CUDA runtime, the context stays current and lives as long as the process.
    int devices = 0;
    TE_CHECKED(*this, cuDeviceGetCount, &devices);
    TE_CHECKED(*this, cuDeviceGet, &device, choice % std::max(devices, 1));
    TE_CHECKED(*this, cuDevicePrimaryCtxRetain, &context, device);
    TE_CHECKED(*this, cuCtxSetCurrent, context);
  }
  TE_CHECKED(*this, cuCtxGetDevice, &device);
  // The legacy stream cannot be asked while a blocking one is being captured.
  context = getUnderlyingContext(createStream().get());
}

CUcontext Driver::getUnderlyingContext(CUstream stream) const {
  CUcontext underlying = nullptr;
  CUgreenCtx green = nullptr;
  TE_CHECKED(*this, cuStreamGetCtx_v2, stream, &underlying, &green);
  return underlying;
}

int Driver::getComputeCapability() const {
  int major = 0, minor = 0;
  TE_CHECKED(*this, cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
             device);
  TE_CHECKED(*this, cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
             device);
  return major * 10 + minor;
}

int Driver::getMultiprocessors() const {
  int count = 0;
  TE_CHECKED(*this, cuDeviceGetAttribute, &count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
  return count;
}

std::string Driver::getDeviceName() const {
  std::array<char, 256> name{};
  TE_CHECKED(*this, cuDeviceGetName, name.data(), name.size() - 1, device);
  return name.data();
}

Owned<void *> Driver::allocate(size_t bytes) const {
  CUdeviceptr address = 0;
  withContext([&] { TE_CHECKED(*this, cuMemAlloc, &address, std::max<size_t>(bytes, 1)); },
              "allocating ", bytes, " bytes");
  return {reinterpret_cast<void *>(address),
          [this](void *data) { cuMemFree(toDevicePointer(data)); }};
}

Owned<void *> Driver::allocatePinned(size_t bytes) const {
  void *data = nullptr;
  TE_CHECKED(*this, cuMemHostAlloc, &data, bytes, CU_MEMHOSTALLOC_DEVICEMAP);
  return {data, [this](void *pinned) { release([&] { cuMemFreeHost(pinned); }); }};
}

void Driver::release(const std::function<void()> &destroy) const {
  // A context that is gone has taken everything with it.
  if (cuCtxPushCurrent(context) != CUDA_SUCCESS)
    return;
  destroy();
  CUcontext popped = nullptr;
  cuCtxPopCurrent(&popped);
}

Owned<CUstream> Driver::createStream(bool urgent) const {
  int priority = 0;
  if (urgent)
    TE_CHECKED(*this, cuCtxGetStreamPriorityRange, nullptr, &priority);
  CUstream stream = nullptr;
  TE_CHECKED(*this, cuStreamCreateWithPriority, &stream, CU_STREAM_NON_BLOCKING, priority);
  return {stream, cuStreamDestroy};
}

Owned<CUevent> Driver::createEvent(CUevent_flags flags) const {
  CUevent event = nullptr;
  TE_CHECKED(*this, cuEventCreate, &event, flags);
  return {event, cuEventDestroy};
}

Owned<CUgraphExec> Driver::capture(CUstream stream, const std::function<void()> &enqueue) const {
  CUgraph graph = nullptr;
  TE_CHECKED(*this, cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  try {
    enqueue();
  } catch (...) {
    if (cuStreamEndCapture(stream, &graph) == CUDA_SUCCESS)
      cuGraphDestroy(graph);
    throw;
  }
  TE_CHECKED(*this, cuStreamEndCapture, stream, &graph);
  const Owned<CUgraph> captured(graph, cuGraphDestroy);
  CUgraphExec executable = nullptr;
  TE_CHECKED(*this, cuGraphInstantiateWithFlags, &executable, graph, 0);
  return {executable, cuGraphExecDestroy};
}

void Driver::report(CUresult result, const char *call) const {
  fail(result == CUDA_ERROR_OUT_OF_MEMORY ? TE_OUT_OF_MEMORY : TE_DEVICE_ERROR, call,
       " failed: ", describe(result));
}

std::string Driver::describe(CUresult result) const {
  const char *name = nullptr, *text = nullptr;
  if (cuGetErrorName(result, &name) != CUDA_SUCCESS ||
      cuGetErrorString(result, &text) != CUDA_SUCCESS)
    return join("CUDA error ", static_cast<int>(result));
  return join(text, " (", name, ")");
}

RelaxedCapture::RelaxedCapture(const Driver &driver) : driver(driver) {
  TE_CHECKED(driver, cuThreadExchangeStreamCaptureMode, &mode);
}

ContextScope::ContextScope(const Driver &driver) : driver(driver) {
  CUcontext current = nullptr;
  TE_CHECKED(driver, cuCtxGetCurrent, &current);
  if (current != driver.getContext()) {
    TE_CHECKED(driver, cuCtxPushCurrent, driver.getContext());
    pushed = true;
  }
}

ContextScope::~ContextScope() {
  CUcontext popped = nullptr;
  if (pushed)
    driver.cuCtxPopCurrent(&popped);
}

} // namespace te::runtime
