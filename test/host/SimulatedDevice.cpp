#include "SimulatedDevice.h"

#include "Gemm.h"
#include "runtime/core/Error.h"

#include <cstring>
#include <dlfcn.h>

using namespace te::host;
using te::runtime::fail;
using te::runtime::Frame;

static const Kernel *load(const te::format::Kernel &kernel) {
  std::string path(kernel.cubin()->begin(), kernel.cubin()->end());
  void *library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void *symbol = library ? dlsym(library, ("describe_" + kernel.name()->str()).c_str()) : nullptr;
  if (!symbol)
    fail(TE_DEVICE_ERROR, "cannot load kernel ", kernel.name()->c_str(), ": ", dlerror());
  return static_cast<const Kernel *>(symbol);
}

SimulatedDevice::SimulatedDevice(const format::Program &program)
    : program(program), saved(program.saved_bytes()), workspace(program.workspace_bytes()) {
  for (const format::Kernel *kernel : *program.kernels())
    kernels.push_back(load(*kernel));
}

void SimulatedDevice::open(Span part) {
  saved.open(part);
  workspace.open(part);
}

void SimulatedDevice::closeAll() {
  saved.closeAll();
  workspace.closeAll();
}

void SimulatedDevice::launch(const format::Launch &command, const Frame &frame) {
  std::vector<Argument> arguments;
  for (const format::Argument *argument : *command.arguments()) {
    if (argument->kind() == format::ArgumentKind::Record) {
      arguments.push_back(frame.record);
      continue;
    }
    open(frame.buffers[argument->address().buffer()]);
    arguments.push_back(reinterpret_cast<Argument>(frame.resolve(argument->address())));
  }
  for (int64_t size : frame.sizes.getDimensions())
    arguments.push_back(size);

  const Kernel &kernel = *kernels[command.kernel()];
  if (kernel.parameters != std::ssize(arguments))
    fail(TE_DEVICE_ERROR, arguments.size(), " arguments for ", kernel.parameters, " parameters");
  const format::Kernel &needs = *program.kernels()->Get(command.kernel());
  Grid grid = {unsigned(frame.sizes[command.blocks()]), int(needs.threads()), needs.shared_bytes()};
  host::launch(kernel, grid, arguments.data());
  closeAll();
}

void SimulatedDevice::zero(void *data, int64_t rows, int64_t rowBytes, int64_t pitchBytes,
                           const Frame &) {
  auto *first = static_cast<std::byte *>(data);
  open({first, size_t((rows - 1) * pitchBytes + rowBytes)});
  for (int64_t row = 0; row < rows; ++row)
    std::memset(first + row * pitchBytes, 0, rowBytes);
  closeAll();
}

void SimulatedDevice::spoilScratch(const format::Address &address, int64_t bytes,
                                   const Frame &frame) {
  Span scratch = frame.buffers[address.buffer()].subspan(address.offset(), bytes);
  open(scratch);
  fillWithNans(scratch);
  closeAll();
}

void SimulatedDevice::gemm(const format::Gemm &gemm, const Frame &frame) {
  spoilScratch(*gemm.scratch(), gemm.scratch_bytes(), frame);
  for (const format::Matrix *matrix : {gemm.a(), gemm.b(), gemm.bias(), gemm.result()}) {
    if (!matrix)
      continue;
    open(frame.buffers[matrix->data()->buffer()]);
    if (matrix->scale_inv())
      open(frame.buffers[matrix->scale_inv()->buffer()]);
  }
  runGemm(gemm, frame);
  closeAll();
}

void SimulatedDevice::attention(const format::Attention &attention, const Frame &frame) {
  spoilScratch(*attention.scratch(), attention.scratch_bytes(), frame);
  Backend::attention(attention, frame);
}
