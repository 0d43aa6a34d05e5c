#include "runtime/cuda/CudaBackend.h"
#include "runtime/core/Error.h"
#include "runtime/format/Libraries.h"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <array>
#include <tuple>

namespace te::runtime {
namespace {

/// How many choices of sizes keep their library plans, pinned ones aside.
constexpr ptrdiff_t kCachedSizes = 64;

class NvtxRange {
public:
  explicit NvtxRange(const char *name) { nvtxRangePushA(name); }
  NvtxRange(const NvtxRange &) = delete;
  NvtxRange &operator=(const NvtxRange &) = delete;
  ~NvtxRange() { nvtxRangePop(); }
};

/// Lets the libraries load kernels and allocate while the caller is capturing a graph.
class RelaxedCapture {
public:
  explicit RelaxedCapture(const Driver &driver) : driver(driver) {
    TE_CHECKED(driver, cuThreadExchangeStreamCaptureMode, &mode);
  }
  RelaxedCapture(const RelaxedCapture &) = delete;
  RelaxedCapture &operator=(const RelaxedCapture &) = delete;
  ~RelaxedCapture() { driver.cuThreadExchangeStreamCaptureMode(&mode); }

private:
  const Driver &driver;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
};

template <typename Action, typename Visit>
void forEachAction(const format::Program &program, const Visit &visit) {
  for (const format::Entry *entry : *program.entries())
    for (const format::Command *command : *entry->commands())
      if (const Action *action = command->action_as<Action>()) {
        const std::string place =
            join(entry->name()->c_str(), ": command '", command->label()->c_str(), "'");
        withContext([&] { visit(*entry, *action, place); }, place);
      }
}

/// Equal for a forward pass and its backward pass.
auto getSettings(const format::Attention &attention, const Sizes &sizes) {
  return std::tuple(sizes[attention.batch()], sizes[attention.query_length()],
                    sizes[attention.key_length()], attention.heads(), attention.kv_heads(),
                    attention.head_dim(), attention.value_dim(), attention.window_left(),
                    attention.window_right(), attention.bottom_right(), attention.dropout());
}

/// A matrix without elements has no tensor map, and its kernel asks nothing of `encoded`.
void encode(const Driver &driver, const format::TensorMap &map, const Frame &frame,
            CUtensorMap &encoded) {
  constexpr cuuint32_t kSwizzleBytes = 128;
  const auto rowBytes = static_cast<cuuint64_t>(frame.sizes[map.row_bytes()]);
  const auto rows = static_cast<cuuint64_t>(frame.sizes[map.rows()]);
  const auto pitch = static_cast<cuuint64_t>(map.pitch_bytes());
  std::array<cuuint64_t, 3> sizes = {rowBytes, rows, map.layers()};
  if (map.sliding())
    sizes = {rowBytes, map.box_rows(), rows};
  const std::array pitches = {
      pitch, map.layers() > 1 ? static_cast<cuuint64_t>(map.layer_pitch_bytes()) : pitch};
  const std::array<cuuint32_t, 3> box = {kSwizzleBytes, map.box_rows(), 1}, steps = {1, 1, 1};
  if (rowBytes > 0 && rows > 0)
    TE_CHECKED(driver, cuTensorMapEncodeTiled, &encoded, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3,
               frame.resolve(map.data()), sizes.data(), pitches.data(), box.data(), steps.data(),
               CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
               CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

bool sparesMultiprocessors(const format::Command &command) {
  const format::Launch *launch = command.action_as_Launch();
  const format::Gemm *gemm = command.action_as_Gemm();
  return (launch && launch->spare_sms() > 0) || (gemm && gemm->spare_sms() > 0);
}

} // namespace

CudaBackend::CudaBackend(const format::Program &program, bool alone)
    : program(program), peers(driver, program, alone), streams(driver, program) {
  checkTarget();
  for (const format::Kernel *kernel : *program.kernels())
    withContext([&] { loadKernel(*kernel); }, "kernel '", kernel->name()->c_str(), "'");

  auto reserve = [&](const format::Launch &launch) {
    pointers.resize(std::max<size_t>(pointers.size(), launch.arguments()->size()));
    if (launch.tensor_maps())
      tensorMaps.resize(std::max<size_t>(tensorMaps.size(), launch.tensor_maps()->size()));
  };
  forEachAction<format::Launch>(program, [&](auto &, auto &launch, auto &) { reserve(launch); });
  forEachAction<format::Attention>(program, [&](auto &, auto &attention, auto &) {
    for (const format::Launch *launch : *attention.generic())
      reserve(*launch);
  });
  parameters.resize(pointers.size() + program.dimensions()->size() + tensorMaps.size());
  multiprocessors = driver.getMultiprocessors();
  launchesEarly = driver.getComputeCapability() >= 90;
}

CudaBackend::~CudaBackend() {
  try {
    context.emplace(driver);
  } catch (const Error &) { // NOLINT(bugprone-empty-catch)
    // The context has been destroyed, and with it all that was loaded into it.
  }
}

void CudaBackend::checkTarget() const {
  const std::string_view target = program.target()->c_str();
  const int found = driver.getComputeCapability();
  if (format::runsOn(target, found))
    return;
  const std::optional<std::string_view> right = format::chooseTarget(found);
  fail(TE_UNAVAILABLE, "the artifact was compiled for ", target, ", but the GPU (",
       driver.getDeviceName(), ") is sm_", found,
       right ? join("; compile it with --target ", *right) : ", on which no target runs");
}

void CudaBackend::loadKernel(const format::Kernel &kernel) {
  // The driver reads the ELF image in place, and the artifact does not align it.
  const std::vector<uint8_t> image(kernel.cubin()->data(),
                                   kernel.cubin()->data() + kernel.cubin()->size());
  CUmodule module = nullptr;
  TE_CHECKED(driver, cuModuleLoadData, &module, image.data());
  modules.emplace_back(module, driver.cuModuleUnload);
  CUfunction &function = functions.emplace_back();
  TE_CHECKED(driver, cuModuleGetFunction, &function, module, kernel.name()->c_str());
  if (kernel.shared_bytes() > 0)
    TE_CHECKED(driver, cuFuncSetAttribute, function,
               CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes());
}

void CudaBackend::prepare(const Sizes &sizes) {
  const std::span dimensions = sizes.getDimensions();
  const auto known = std::ranges::find_if(cache, [&](const Specialization &plans) {
    return std::ranges::equal(plans.dimensions, dimensions);
  });
  if (known != cache.end()) {
    cache.splice(cache.begin(), cache, known);
    return;
  }

  const NvtxRange range("prepare");
  const ContextScope scope(driver);
  const RelaxedCapture relaxed(driver);
  const bool atBounds = cache.empty();
  Specialization plans{.dimensions = {dimensions.begin(), dimensions.end()}, .pinned = atBounds};
  planGemms(plans, sizes, atBounds);
  planAttention(plans, sizes);

  if (std::ranges::count(cache, false, &Specialization::pinned) == kCachedSizes) {
    const auto oldest =
        std::ranges::find(cache.rbegin(), cache.rend(), false, &Specialization::pinned);
    cache.erase(std::next(oldest).base());
  }
  cache.push_front(std::move(plans));
}

void CudaBackend::planGemms(Specialization &plans, const Sizes &sizes, bool atBounds) {
  forEachAction<format::Gemm>(
      program, [&](const format::Entry &entry, const format::Gemm &gemm, const std::string &place) {
        if (sizes[gemm.m()] == 0 || sizes[gemm.n()] == 0 || sizes[gemm.k()] == 0)
          return;
        if (!cublas)
          cublas.emplace(driver);
        for (const GemmSteps::Step &step : GemmSteps(gemm, sizes)) {
          const auto *call = std::get_if<GemmCall>(&step);
          if (!call)
            continue;
          GemmPlan &plan =
              plans.gemms.try_emplace({&gemm, call->firstRow}, *cublas, entry, *call).first->second;
          if (atBounds && gemm.algorithm() && call->firstRow == 0 &&
              !plan.selectAlgorithm(gemm.algorithm()->string_view()))
            plans.fallbacks += join(place, " runs cuBLASLt's first choice, because the tuned one, ",
                                    gemm.algorithm()->c_str(), ", is not offered here\n");
        }
      });
}

void CudaBackend::planAttention(Specialization &plans, const Sizes &sizes) {
  std::vector<std::pair<const format::Attention *, std::string>> refusals;
  forEachAction<format::Attention>(
      program, [&](auto &, const format::Attention &attention, auto &) {
        if (sizes[attention.batch()] == 0 || sizes[attention.query_length()] == 0 ||
            sizes[attention.key_length()] == 0)
          return;
        if (!cudnn)
          cudnn.emplace(driver);
        auto outcome = cudnn->plan(attention, sizes);
        auto *reason = std::get_if<std::string>(&outcome);
        if (reason && program.require_native())
          fail(TE_DEVICE_ERROR,
               "--require-native rules out the generic kernels, but cuDNN refused: ", *reason);
        if (reason)
          refusals.emplace_back(&attention, std::move(*reason));
        else
          plans.attentions[&attention] = std::move(std::get<0>(outcome));
      });

  // The two passes fall back together: cuDNN's dropout mask is not that of the generic kernels.
  forEachAction<format::Attention>(program, [&](auto &, const format::Attention &attention,
                                                const std::string &place) {
    const auto refusal =
        std::ranges::find(refusals, getSettings(attention, sizes),
                          [&](const auto &refused) { return getSettings(*refused.first, sizes); });
    if (refusal == refusals.end())
      return;
    plans.attentions.erase(&attention);
    plans.fallbacks += join(place, " runs on generic kernels, because cuDNN refused the ",
                            refusal->first->output_grad() ? "backward" : "forward",
                            " pass: ", refusal->second, "\n");
  });
}

void CudaBackend::connect(std::vector<std::shared_ptr<Communicator>> communicators) {
  const ContextScope scope(driver);
  peers.connect(std::move(communicators));
}

void CudaBackend::beginEntry(const format::Entry &entry, const Frame &frame) {
  context.emplace(driver);
  nvtxRangePushA(entry.name()->c_str());
  streams.begin(frame.stream);
  mayStartEarly = true;
  try {
    peers.beginEntry(entry, frame);
  } catch (...) {
    endEntry();
    throw;
  }
}

void CudaBackend::endEntry() noexcept {
  peers.endEntry(streams.get(0));
  nvtxRangePop();
  context.reset();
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
  size_t count = 0;
  for (const format::Argument *argument : *launch.arguments()) {
    if (argument->kind() == format::ArgumentKind::Record) {
      parameters[count] = &frame.record;
    } else {
      pointers[count] = frame.resolve(argument->address());
      parameters[count] = static_cast<const void *>(&pointers[count]);
    }
    ++count;
  }
  for (const int64_t &dimension : frame.sizes.getDimensions())
    parameters[count++] = &dimension;
  for (size_t index = 0; launch.tensor_maps() && index < launch.tensor_maps()->size(); ++index) {
    encode(driver, *launch.tensor_maps()->Get(index), frame, tensorMaps[index]);
    parameters[count++] = &tensorMaps[index];
  }

  const format::Kernel &kernel = *program.kernels()->Get(launch.kernel());
  int64_t blocks = frame.sizes[launch.blocks()];
  const int64_t room = multiprocessors - int64_t{launch.spare_sms()};
  if (const int64_t cluster = kernel.persistent_cluster())
    blocks = std::min(blocks, std::max<int64_t>(room / cluster, 1) * cluster);
  CUlaunchAttribute early{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                          .value = {.programmaticStreamSerializationAllowed = 1}};
  const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(blocks),
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = kernel.threads(),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = kernel.shared_bytes(),
                              .hStream = static_cast<CUstream>(frame.stream),
                              .attrs = &early,
                              .numAttrs = launchesEarly && mayStartEarly ? 1U : 0U};
  TE_CHECKED(driver, cuLaunchKernelEx, &config, functions[launch.kernel()],
             const_cast<void **>(parameters.data()), nullptr);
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
  const CUDA_MEMCPY2D ranges{.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                             .srcDevice = toDevicePointer(frame.resolve(copy.from)),
                             .srcPitch = static_cast<size_t>(copy.fromPitch),
                             .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                             .dstDevice = toDevicePointer(frame.resolve(copy.to)),
                             .dstPitch = static_cast<size_t>(copy.toPitch),
                             .WidthInBytes = static_cast<size_t>(copy.rowBytes),
                             .Height = static_cast<size_t>(copy.rows)};
  TE_CHECKED(driver, cuMemcpy2DAsync, &ranges, static_cast<CUstream>(frame.stream));
}

void CudaBackend::gemm(const GemmCall &call, const Frame &frame) {
  const format::Gemm &gemm = *call.command;
  GemmPlan &plan = cache.front().gemms.at({&gemm, call.firstRow});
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
  Specialization &plans = cache.front();
  const auto plan = plans.attentions.find(&attention);
  if (plan == plans.attentions.end()) {
    Backend::attention(attention, frame);
    return;
  }

  if (!plans.pinned) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    TE_CHECKED(driver, cuStreamIsCapturing, static_cast<CUstream>(frame.stream), &status);
    plans.pinned = status != CU_STREAM_CAPTURE_STATUS_NONE;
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
  plan->second->run(frame);
}

} // namespace te::runtime
