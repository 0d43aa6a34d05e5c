#include "runtime/cuda/RunScope.h"

namespace te::runtime {

static bool isDefault(CUstream stream) {
  return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

static bool isOnDevice(const Driver &driver) {
  CUdevice device = 0;
  TE_CHECKED(driver, cuCtxGetDevice, &device);
  return device == driver.getDevice();
}

RunScope::RunScope(const Driver &driver, CUstream stream) : driver(driver), stream(stream) {
  CUcontext current = nullptr;
  TE_CHECKED(driver, cuCtxGetCurrent, &current);
  if (current == driver.getContext())
    return;
  if (!current || !isDefault(stream) || !isOnDevice(driver)) {
    context.emplace(driver);
    return;
  }
  if (driver.getUnderlyingContext(stream) == driver.getContext())
    return;

  const Owned<CUevent> start = driver.createEvent(CU_EVENT_DISABLE_TIMING);
  TE_CHECKED(driver, cuEventRecord, start.get(), stream);
  context.emplace(driver);
  TE_CHECKED(driver, cuStreamWaitEvent, stream, start.get(), 0);
  end = driver.createEvent(CU_EVENT_DISABLE_TIMING);
}

RunScope::~RunScope() {
  // These fail only if a stream has, which the caller learns from its next use.
  if (!end || driver.cuEventRecord(end.get(), stream) != CUDA_SUCCESS)
    return;
  context.reset();
  driver.cuStreamWaitEvent(stream, end.get(), 0);
}

} // namespace te::runtime
