#include "runtime/cuda/Trap.h"
#include "runtime/cuda/Abandonable.h"

#include <array>
#include <atomic>

namespace te::runtime {
namespace {

/// The driver compiles it, so that it serves artifacts of every target and age.
constexpr const char *kKernel = R"(
.version 7.0
.target sm_80
.address_size 64
.visible .entry te_trap(.param .u64 is_sprung, .param .u64 word) {
  .reg .pred %sprung;
  .reg .u32 %flag;
  .reg .u64 %address;
  ld.param.u64 %address, [is_sprung];
  ld.volatile.u32 %flag, [%address];
  setp.ne.u32 %sprung, %flag, 0;
  @%sprung trap;
  ld.param.u64 %address, [word];
  st.volatile.u32 [%address], 0;
  ret;
})";

CUresult launch(decltype(::cuLaunchKernelEx) *launchKernel, CUfunction function, void *isSprung,
                void *word, CUstream stream) {
  const CUlaunchConfig config{.gridDimX = 1,
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = 1,
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .hStream = stream};
  std::array parameters = {static_cast<void *>(&isSprung), static_cast<void *>(&word)};
  return launchKernel(&config, function, parameters.data(), nullptr);
}

} // namespace

Trap::Trap(const Driver &driver) : driver(driver) {
  const ContextScope scope(driver);
  const RelaxedCapture relaxed(driver);
  isSprung = driver.allocatePinned(sizeof(uint32_t));
  *static_cast<uint32_t *>(isSprung.get()) = 0;
  CUmodule loaded = nullptr;
  TE_CHECKED(driver, cuModuleLoadData, &loaded, kKernel);
  module = {loaded,
            [&driver](CUmodule unused) { driver.release([&] { driver.cuModuleUnload(unused); }); }};
  TE_CHECKED(driver, cuModuleGetFunction, &function, loaded, "te_trap");
  urgentStream = driver.createStream(/*urgent=*/true);
}

void Trap::clearUnlessSprung(void *word, CUstream stream) const {
  driver.check(launch(driver.cuLaunchKernelEx, function, isSprung.get(), word, stream),
               "cuLaunchKernelEx");
}

void Trap::spring() const {
  std::atomic_ref(*static_cast<uint32_t *>(isSprung.get())).store(1);
  // The launch, or the kernel, may have to queue behind the very transfer that is stuck.
  startAbandonable([context = driver.getContext(), setContext = driver.cuCtxSetCurrent,
                    launchKernel = driver.cuLaunchKernelEx, wait = driver.cuStreamSynchronize,
                    function = function, flag = isSprung.get(), stream = urgentStream.get()] {
    if (setContext(context) == CUDA_SUCCESS &&
        launch(launchKernel, function, flag, nullptr, stream) == CUDA_SUCCESS)
      wait(stream);
  }).wait_for(std::chrono::seconds(2));
}

} // namespace te::runtime
