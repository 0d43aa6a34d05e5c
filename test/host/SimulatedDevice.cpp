#include "SimulatedDevice.h"

#include "Gemm.h"
#include "runtime/core/Error.h"

#include <algorithm>
#include <cstring>
#include <dlfcn.h>
#include <list>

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

SimulatedDevice::SimulatedDevice(const format::Program &program, std::vector<int64_t> ranks)
    : program(program), ranks(std::move(ranks)), saved(program.saved_bytes()),
      workspace(program.workspace_bytes()) {
  for (const format::Kernel *kernel : *program.kernels())
    kernels.push_back(load(*kernel));
}

void SimulatedDevice::schedule(const format::Command &command, const Frame &frame) {
  if (queue.empty())
    queuedFrame = std::make_unique<Frame>(frame);
  queue.push_back(&command);
}

void SimulatedDevice::finishEntry() {
  queue.clear();
  workspace.spoil();
}

std::vector<std::byte> SimulatedDevice::read(const format::Address &source, int64_t offset,
                                             int64_t bytes) {
  open(getFrame().buffers[source.buffer()]);
  const std::byte *first = locate(source, offset, bytes, getFrame());
  std::vector<std::byte> copied(first, first + bytes);
  closeAll();
  return copied;
}

void SimulatedDevice::write(const format::Address &target, std::span<const std::byte> bytes) {
  open(getFrame().buffers[target.buffer()]);
  std::ranges::copy(bytes, locate(target, 0, std::ssize(bytes), getFrame()));
  closeAll();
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
  std::list<TensorMap> maps;
  for (size_t index = 0; command.tensor_maps() && index < command.tensor_maps()->size(); ++index) {
    const format::TensorMap &map = *command.tensor_maps()->Get(index);
    maps.push_back({static_cast<unsigned char *>(frame.resolve(map.data())),
                    frame.sizes[map.rows()], frame.sizes[map.row_bytes()], map.pitch_bytes(),
                    map.layer_pitch_bytes(), map.box_rows(), map.sliding(), map.floats()});
    arguments.push_back(reinterpret_cast<Argument>(&maps.back()));
  }

  const Kernel &kernel = *kernels[command.kernel()];
  if (kernel.parameters != std::ssize(arguments))
    fail(TE_DEVICE_ERROR, arguments.size(), " arguments for ", kernel.parameters, " parameters");
  const format::Kernel &needs = *program.kernels()->Get(command.kernel());
  Grid grid = {unsigned(frame.sizes[command.blocks()]), needs.shared_bytes()};
  // So few that each takes several tiles.
  if (needs.persistent_cluster())
    grid.ctas = std::min(grid.ctas, 2 * needs.persistent_cluster());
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

void SimulatedDevice::copy(const runtime::RowCopy &copy, const Frame &frame) {
  if (copy.rowBytes <= 0 || copy.rowBytes > std::min(copy.fromPitch, copy.toPitch))
    fail(TE_DEVICE_ERROR, "a copy has rows of ", copy.rowBytes, " bytes");
  open(frame.buffers[copy.from.buffer()]);
  open(frame.buffers[copy.to.buffer()]);
  for (int64_t row = 0; row < copy.rows; ++row)
    std::memcpy(locate(copy.to, row * copy.toPitch, copy.rowBytes, frame),
                locate(copy.from, row * copy.fromPitch, copy.rowBytes, frame), copy.rowBytes);
  closeAll();
}

void SimulatedDevice::gemm(const runtime::GemmCall &call, const Frame &frame) {
  const format::Gemm &gemm = *call.command;
  spoilScratch(*gemm.scratch(), gemm.scratch_bytes(), frame);
  for (const format::Address *address :
       {&call.a, &call.b, &call.result, call.aScale ? &*call.aScale : nullptr,
        call.bScale ? &*call.bScale : nullptr, gemm.alpha(),
        gemm.bias() ? gemm.bias()->data() : nullptr})
    if (address)
      open(frame.buffers[address->buffer()]);
  runGemm(call, frame);
  closeAll();
}

void SimulatedDevice::attention(const format::Attention &attention, const Frame &frame) {
  spoilScratch(*attention.scratch(), attention.scratch_bytes(), frame);
  Backend::attention(attention, frame);
}
