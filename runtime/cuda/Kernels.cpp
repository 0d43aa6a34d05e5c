#include "runtime/cuda/Kernels.h"
#include "runtime/core/Error.h"
#include "runtime/format/Targets.h"

#include <algorithm>
#include <array>

namespace te::runtime {

/// A matrix without elements has no tensor map, and its kernel asks nothing of `encoded`.
static void encode(const Driver &driver, const format::TensorMap &map, const Frame &frame,
                   CUtensorMap &encoded) {
  constexpr cuuint32_t kSwizzleBytes = 128;
  const auto rowBytes = static_cast<cuuint64_t>(frame.sizes[map.row_bytes()]);
  const auto rows = static_cast<cuuint64_t>(frame.sizes[map.rows()]);
  const auto pitch = static_cast<cuuint64_t>(map.pitch_bytes());
  const cuuint32_t elementBytes = map.floats() ? sizeof(float) : 1;
  std::array<cuuint64_t, 3> sizes = {rowBytes / elementBytes, rows, map.layers()};
  if (map.sliding())
    sizes = {sizes[0], map.box_rows(), rows};
  const std::array pitches = {
      pitch, map.layers() > 1 ? static_cast<cuuint64_t>(map.layer_pitch_bytes()) : pitch};
  const std::array<cuuint32_t, 3> box = {kSwizzleBytes / elementBytes, map.box_rows(), 1},
                                  steps = {1, 1, 1};
  if (rowBytes > 0 && rows > 0)
    TE_CHECKED(driver, cuTensorMapEncodeTiled, &encoded,
               map.floats() ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT8, 3,
               frame.resolve(map.data()), sizes.data(), pitches.data(), box.data(), steps.data(),
               CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
               CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

Kernels::Kernels(const Driver &driver, const format::Program &program)
    : canStartEarly(driver.getComputeCapability() >= 90), driver(driver), program(program),
      multiprocessors(driver.getMultiprocessors()) {
  checkTarget();
  const RelaxedCapture relaxed(driver);
  for (const format::Kernel *kernel : *program.kernels())
    withContext([&] { load(*kernel); }, "kernel '", kernel->name()->c_str(), "'");

  for (const format::Entry *entry : *program.entries()) {
    for (const format::Command *command : *entry->commands()) {
      if (const format::Launch *launch = command->action_as_Launch())
        reserve(*launch);
      if (const format::Attention *attention = command->action_as_Attention())
        for (const format::Launch *launch : *attention->generic())
          reserve(*launch);
    }
  }
  parameters.resize(pointers.size() + program.dimensions()->size() + tensorMaps.size());
}

void Kernels::reserve(const format::Launch &launch) {
  pointers.resize(std::max<size_t>(pointers.size(), launch.arguments()->size()));
  tensorMaps.resize(std::max<size_t>(tensorMaps.size(), format::getSize(launch.tensor_maps())));
}

void Kernels::checkTarget() const {
  const std::string_view target = program.target()->c_str();
  const int found = driver.getComputeCapability();
  if (format::runsOn(target, found))
    return;
  const std::optional<std::string_view> right = format::chooseTarget(found);
  fail(TE_UNAVAILABLE, "the artifact was compiled for ", target, ", but the GPU (",
       driver.getDeviceName(), ") is sm_", found,
       right ? join("; compile it with --target ", *right) : ", on which no target runs");
}

void Kernels::load(const format::Kernel &kernel) {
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

CUDA_KERNEL_NODE_PARAMS_v3 Kernels::bind(const format::Launch &launch, const Frame &frame) {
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
  for (size_t index = 0; index < format::getSize(launch.tensor_maps()); ++index) {
    encode(driver, *launch.tensor_maps()->Get(index), frame, tensorMaps[index]);
    parameters[count++] = &tensorMaps[index];
  }

  const format::Kernel &kernel = *program.kernels()->Get(launch.kernel());
  int64_t blocks = frame.sizes[launch.blocks()];
  const int64_t room = multiprocessors - int64_t{launch.spare_sms()};
  if (const int64_t cluster = kernel.persistent_cluster())
    blocks = std::min(blocks, std::max<int64_t>(room / cluster, 1) * cluster);
  return {.func = functions[launch.kernel()],
          .gridDimX = static_cast<unsigned>(blocks),
          .gridDimY = 1,
          .gridDimZ = 1,
          .blockDimX = kernel.threads(),
          .blockDimY = 1,
          .blockDimZ = 1,
          .sharedMemBytes = kernel.shared_bytes(),
          .kernelParams = const_cast<void **>(parameters.data())};
}

void Kernels::launch(const format::Launch &launch, const Frame &frame, bool mayStartEarly) {
  const CUDA_KERNEL_NODE_PARAMS_v3 bound = bind(launch, frame);
  CUlaunchAttribute early{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                          .value = {.programmaticStreamSerializationAllowed = 1}};
  const CUlaunchConfig config{.gridDimX = bound.gridDimX,
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = bound.blockDimX,
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = bound.sharedMemBytes,
                              .hStream = static_cast<CUstream>(frame.stream),
                              .attrs = &early,
                              .numAttrs = canStartEarly && mayStartEarly ? 1U : 0U};
  TE_CHECKED(driver, cuLaunchKernelEx, &config, bound.func, bound.kernelParams, nullptr);
}

} // namespace te::runtime
