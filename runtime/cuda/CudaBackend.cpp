#include "runtime/cuda/CudaBackend.h"
#include "runtime/core/Error.h"

#include <nvtx3/nvToolsExt.h>

namespace te::runtime {
namespace {

class NvtxRange {
public:
  explicit NvtxRange(const char *name) { nvtxRangePushA(name); }
  NvtxRange(const NvtxRange &) = delete;
  NvtxRange &operator=(const NvtxRange &) = delete;
  ~NvtxRange() { nvtxRangePop(); }
};

bool sparesMultiprocessors(const format::Command &command) {
  const format::Launch *launch = command.action_as_Launch();
  const format::Gemm *gemm = command.action_as_Gemm();
  return (launch && launch->spare_sms() > 0) || (gemm && gemm->spare_sms() > 0);
}

} // namespace

CudaBackend::CudaBackend(const format::Program &program, uint32_t loadFlags)
    : context(std::in_place, driver), peers(driver, program, loadFlags), streams(driver, program),
      kernels(driver, program), replays(driver, program, kernels), libraries(driver, program) {
  context.reset();
}

CudaBackend::~CudaBackend() {
  try {
    context.emplace(driver);
  } catch (const Error &) {
    // The context has been destroyed, and with it all that was loaded into it.
    return;
  }
  // Nothing says that a kernel may be unloaded while it runs, and NCCL's would be aborted.
  if (hasRun)
    driver.cuCtxSynchronize();
}

void CudaBackend::prepare(const Sizes &sizes) {
  const NvtxRange range("prepare");
  libraries.select(sizes);
}

void CudaBackend::connect(std::vector<std::shared_ptr<Communicator>> communicators) {
  const ContextScope scope(driver);
  peers.connect(std::move(communicators));
}

void CudaBackend::beginEntry(const format::Entry &entry, const Frame &frame) {
  run.emplace(driver, static_cast<CUstream>(frame.stream));
  nvtxRangePushA(entry.name()->c_str());
  mayStartEarly = hasRun = true;
  try {
    streams.begin(frame.stream, libraries.mayRunSideBySide());
    peers.beginEntry(entry, frame);
  } catch (...) {
    endEntry();
    throw;
  }
}

void CudaBackend::endEntry() noexcept {
  peers.endEntry(streams.get(0));
  nvtxRangePop();
  run.reset();
}

void CudaBackend::schedule(const format::Command &command, const Frame &frame) {
  const uint32_t stream = command.stream();
  if (const format::Signal *signal = command.action_as_Signal()) {
    streams.signal(stream, signal->event());
  } else if (const format::Wait *wait = command.action_as_Wait()) {
    streams.wait(stream, wait->event());
  } else {
    Frame own = frame;
    own.stream = streams.get(stream);
    mayStartEarly = streams.admitEarly(stream, sparesMultiprocessors(command));
    execute(command, own);
  }
}

void CudaBackend::communicate(const format::Collective &collective, const Frame &frame) {
  peers.communicate(collective, frame);
}

void CudaBackend::execute(const format::Command &command, const Frame &frame) {
  const NvtxRange range(command.label()->c_str());
  Backend::execute(command, frame);
}

void CudaBackend::launch(const format::Launch &launch, const Frame &frame) {
  kernels.launch(launch, frame, mayStartEarly);
}

void CudaBackend::zero(void *data, int64_t rows, int64_t rowBytes, int64_t pitchBytes,
                       const Frame &frame) {
  auto *stream = static_cast<CUstream>(frame.stream);
  if (rows == 1 || rowBytes == pitchBytes)
    TE_CHECKED(driver, cuMemsetD8Async, toDevicePointer(data), 0, rows * rowBytes, stream);
  else
    TE_CHECKED(driver, cuMemsetD2D8Async, toDevicePointer(data), pitchBytes, 0, rowBytes, rows,
               stream);
}

void CudaBackend::copy(const RowCopy &copy, const Frame &frame) {
  // The call for two dimensions promises only the pitches that cuMemAllocPitch gives.
  const auto rows = static_cast<size_t>(copy.rows);
  const CUDA_MEMCPY3D ranges{.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                             .srcDevice = toDevicePointer(frame.resolve(copy.from)),
                             .srcPitch = static_cast<size_t>(copy.fromPitch),
                             .srcHeight = rows,
                             .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                             .dstDevice = toDevicePointer(frame.resolve(copy.to)),
                             .dstPitch = static_cast<size_t>(copy.toPitch),
                             .dstHeight = rows,
                             .WidthInBytes = static_cast<size_t>(copy.rowBytes),
                             .Height = rows,
                             .Depth = 1};
  TE_CHECKED(driver, cuMemcpy3DAsync, &ranges, static_cast<CUstream>(frame.stream));
}

void CudaBackend::gemm(const GemmCall &call, const Frame &frame) {
  const format::Gemm &gemm = *call.command;
  GemmPlan &plan = libraries.getGemm(call);
  plan.run({.a = frame.resolve(call.a),
            .b = frame.resolve(call.b),
            .aScale = frame.resolve(call.aScale),
            .bScale = frame.resolve(call.bScale),
            .alpha = frame.resolve(gemm.alpha()),
            .bias = frame.resolve(gemm.bias()),
            .result = frame.resolve(call.result),
            .scratch = frame.resolve(gemm.scratch())},
           static_cast<CUstream>(frame.stream));
}

void CudaBackend::attention(const format::Attention &attention, const Frame &frame) {
  const AttentionPlan *plan = libraries.findAttention(attention);
  if (!plan) {
    Backend::attention(attention, frame);
    return;
  }

  // Padding tokens get zeros, which cuDNN does not promise to write.
  if (attention.query_lengths()) {
    const int64_t batch = frame.sizes[attention.batch()];
    const int64_t queries = batch * frame.sizes[attention.query_length()];
    const int64_t keys = batch * frame.sizes[attention.key_length()];
    const int64_t heads = attention.heads(), kvHeads = attention.kv_heads();
    if (attention.output_grad()) {
      zeroMatrix(*attention.query_grad(), queries, heads * attention.head_dim(), frame);
      zeroMatrix(*attention.key_grad(), keys, kvHeads * attention.head_dim(), frame);
      zeroMatrix(*attention.value_grad(), keys, kvHeads * attention.value_dim(), frame);
    } else {
      zeroMatrix(*attention.output(), queries, heads * attention.value_dim(), frame);
    }
  }
  plan->run(frame);
  libraries.keepUntilDone(static_cast<CUstream>(frame.stream));
}

} // namespace te::runtime
