#include "test/runtime/FakeCuda.h"

#include <cublasLt.h>
#include <cuda.h>
#include <cudnn.h>
#include <nccl.h>

#include <cstring>
#include <dlfcn.h>
#include <link.h>
#include <utility>

using te::test::fakeCuda;

namespace {

CUstreamCaptureMode captureMode = CU_STREAM_CAPTURE_MODE_GLOBAL;
std::string lastMissing;

/// Stands for every handle, and has room for what the runtime keeps in pinned memory.
long object;

template <auto OutOfMemory>
int make(void **handle) {
  if (fakeCuda.handlesLeft-- == 0)
    return OutOfMemory;
  ++fakeCuda.handles;
  *handle = &object;
  return 0;
}

int makeInDriver(void **handle) { return make<CUDA_ERROR_OUT_OF_MEMORY>(handle); }
int makeInCublas(void **handle) { return make<CUBLAS_STATUS_ALLOC_FAILED>(handle); }
int makeInCudnn(void **handle) {
  return make<CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED>(handle);
}

int allocate(void **handle) {
  if (fakeCuda.isCapturing && captureMode != CU_STREAM_CAPTURE_MODE_RELAXED)
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return makeInDriver(handle);
}

int destroy() {
  --fakeCuda.handles;
  return 0;
}

int launch() {
  ++fakeCuda.runningLaunches;
  return 0;
}

int enqueue(const char *name, void *stream) {
  fakeCuda.enqueued.emplace_back(name, stream);
  return 0;
}

int startInNccl() {
  if (fakeCuda.ncclCallsInProgress > 0)
    return ncclInvalidArgument;
  fakeCuda.ncclCallsInProgress = fakeCuda.ncclBlocks ? 0 : 1;
  return fakeCuda.ncclBlocks ? ncclSuccess : ncclInProgress;
}

template <typename Value>
int give(Value *result, Value value) {
  *result = value;
  return 0;
}

int describeDriverError(CUresult result, const char **text) {
  return give(text, result == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "another error");
}

int getDeviceAttribute(int *value, CUdevice_attribute attribute) {
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
    return give(value, fakeCuda.capability / 10);
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
    return give(value, fakeCuda.capability % 10);
  return give(value, 100);
}

int setMatmulAttribute(void *, int attribute, const void *data, size_t size) {
  long value = 0;
  std::memcpy(&value, data, size);
  fakeCuda.matmul[attribute] = {value, size};
  return 0;
}

/// The heuristic offers one engine, which needs no memory.
int getCudnnAttribute(void *, int attribute, int, int64_t, int64_t *count, void *value) {
  if (attribute == CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED)
    give(static_cast<int32_t *>(value), 0);
  if (attribute == CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE)
    give<int64_t>(static_cast<int64_t *>(value), 0);
  return count ? give<int64_t>(count, attribute == CUDNN_ATTR_ENGINEHEUR_RESULTS ? 1 : 0) : 0;
}

/// Callers pass more arguments than these functions take, which the calling convention allows.
struct Function {
  template <typename Callable>
  Function(Callable callable) : address(reinterpret_cast<void *>(+callable)) {}
  void *address;
};

const std::map<std::string_view, Function> kFunctions = {
    {"cuCtxGetCurrent", [](void **context) { return give<void *>(context, &object); }},
    {"cuCtxSynchronize", [] { return fakeCuda.runningLaunches = 0; }},
    {"cuDeviceGetAttribute", getDeviceAttribute},
    {"cuDriverGetVersion", [](int *version) { return give(version, fakeCuda.driverVersion); }},
    {"cuEventCreate", makeInDriver},
    {"cuEventDestroy_v2", destroy},
    {"cuEventQuery",
     [] { return fakeCuda.runningLaunches > 0 ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS; }},
    {"cuGetErrorName", describeDriverError},
    {"cuGetErrorString", describeDriverError},
    {"cuGraphExecDestroy", destroy},
    {"cuGraphInstantiateWithFlags", allocate},
    {"cuGraphLaunch", [](void *, void *stream) { return enqueue("graph", stream); }},
    {"cuLaunchKernelEx",
     [](const CUlaunchConfig *config) { return enqueue("kernel", config->hStream) + launch(); }},
    {"cuMemAlloc_v2", allocate},
    {"cuMemFree_v2", destroy},
    {"cuMemFreeHost", destroy},
    {"cuMemHostAlloc", allocate},
    {"cuMemsetD32Async",
     [](void *, int, size_t, void *stream) { return enqueue("memset", stream); }},
    {"cuModuleLoadData", allocate},
    {"cuModuleUnload",
     [] {
       fakeCuda.unloadedWhileRunning |= fakeCuda.runningLaunches > 0;
       return destroy();
     }},
    {"cuStreamCreateWithPriority", makeInDriver},
    {"cuStreamDestroy_v2", destroy},
    {"cuStreamGetCtx_v2", [](void *, void **context) { return give<void *>(context, &object); }},
    {"cuStreamGetGreenCtx",
     [](void *, void **green) {
       return give<void *>(green, fakeCuda.isGreen ? &object : nullptr);
     }},
    {"cuStreamIsCapturing",
     [](void *stream) {
       return stream == CU_STREAM_LEGACY && fakeCuda.isCapturingBlockingStream
                  ? CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
                  : CUDA_SUCCESS;
     }},
    {"cuThreadExchangeStreamCaptureMode",
     [](CUstreamCaptureMode *mode) { return give(mode, std::exchange(captureMode, *mode)); }},

    {"cudaGetDeviceProperties",
     [](cudaDeviceProp *properties) {
       return give(properties, {.major = fakeCuda.capability / 10});
     }},

    {"cublasLtCreate", makeInCublas},
    {"cublasLtDestroy", destroy},
    {"cublasLtGetStatusName", [] { return "CUBLAS_STATUS_ALLOC_FAILED"; }},
    {"cublasLtGetVersion", [] { return fakeCuda.cublasVersion; }},
    {"cublasLtMatmul",
     [](void *, void *, void *, void *, void *, void *, void *, void *, void *, void *, void *,
        void *, void *, void *, size_t, void *stream) { return enqueue("gemm", stream); }},
    {"cublasLtMatmulAlgoGetHeuristic",
     [](void *, void *, void *, void *, void *, void *, void *, int, void *, int *count) -> int {
       return fakeCuda.handlesLeft-- == 0 ? CUBLAS_STATUS_ALLOC_FAILED : give(count, 1);
     }},
    {"cublasLtMatmulDescCreate", makeInCublas},
    {"cublasLtMatmulDescDestroy", destroy},
    {"cublasLtMatmulDescSetAttribute", setMatmulAttribute},
    {"cublasLtMatmulPreferenceCreate", makeInCublas},
    {"cublasLtMatmulPreferenceDestroy", destroy},
    {"cublasLtMatrixLayoutCreate", makeInCublas},
    {"cublasLtMatrixLayoutDestroy", destroy},

    {"cudnnBackendCreateDescriptor",
     [](int kind, void **descriptor) {
       // Only a plan holds kernels.
       return kind == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR
                  ? makeInCudnn(descriptor)
                  : give<void *>(descriptor, &captureMode);
     }},
    {"cudnnBackendDestroyDescriptor",
     [](void *descriptor) { return descriptor == &object ? destroy() : 0; }},
    {"cudnnBackendExecute", launch},
    {"cudnnBackendGetAttribute", getCudnnAttribute},
    {"cudnnCreate", makeInCudnn},
    {"cudnnDestroy", destroy},
    {"cudnnGetCudartVersion", [] { return fakeCuda.cudnnCudaVersion; }},
    {"cudnnGetErrorString", [] { return "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"; }},
    {"cudnnGetVersion", [] { return fakeCuda.cudnnVersion; }},

    {"ncclAllGather",
     [](void *, void *, size_t, int, void *, void *stream) { return enqueue("gather", stream); }},
    {"ncclCommCount", [](void *, int *ranks) { return give(ranks, 2); }},
    {"ncclCommGetAsyncError",
     [](void *, int *state) { return give(state, fakeCuda.ncclCallsInProgress = 0); }},
    {"ncclCommInitRankConfig", startInNccl},
    {"ncclGetErrorString", [] { return "an error"; }},
    {"ncclGetLastError", [] { return ""; }},
    {"ncclGetVersion", [](int *version) { return give(version, fakeCuda.ncclVersion); }}};

} // namespace

#pragma GCC visibility push(default)

void *dlopen(const char *path, int) noexcept {
  static std::map<std::string, link_map> files;
  const char *slash = std::strrchr(path, '/');
  const std::string name = slash ? slash + 1 : path;
  if (fakeCuda.absent.contains(name)) {
    lastMissing = name + ": no such file";
    return nullptr;
  }
  auto &[fullPath, file] = *files.try_emplace("/fake/" + name).first;
  file.l_name = const_cast<char *>(fullPath.c_str());
  return &file;
}

char *dlerror() noexcept {
  static std::string reported;
  reported = std::exchange(lastMissing, "");
  return reported.empty() ? nullptr : reported.data();
}

int dlinfo(void *handle, int, void *file) noexcept {
  return give(static_cast<void **>(file), handle);
}

void *dlsym(void *, const char *name) noexcept {
  const auto found = kFunctions.find(name);
  return (found == kFunctions.end() ? Function([] { return 0; }) : found->second).address;
}

#pragma GCC visibility pop
