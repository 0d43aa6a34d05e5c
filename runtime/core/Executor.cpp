#include "runtime/core/Executor.h"
#include "runtime/core/Error.h"

#include <algorithm>

namespace te::runtime {
namespace {

bool isAligned(const void *pointer, uintptr_t alignment) {
  return reinterpret_cast<uintptr_t>(pointer) % alignment == 0;
}

std::span<std::byte> bindTensor(const format::Tensor &tensor, void *data, const Sizes &sizes) {
  const int64_t bytes = sizes[tensor.bytes()];
  if (!data && bytes > 0)
    fail(TE_INVALID_ARGUMENT, "tensor '", tensor.name()->c_str(), "' is NULL");
  if (!isAligned(data, TE_TENSOR_ALIGNMENT))
    fail(TE_INVALID_ARGUMENT, "tensor '", tensor.name()->c_str(), "' is not aligned to ",
         int{TE_TENSOR_ALIGNMENT}, " bytes");
  return {static_cast<std::byte *>(data), static_cast<size_t>(bytes)};
}

std::span<std::byte> bindInArena(SavedLayout::Range range, const char *name, void *arena,
                                 size_t given, size_t needed) {
  if (needed == 0)
    return {};
  if (!arena)
    fail(TE_INVALID_ARGUMENT, "the ", name, " arena is NULL");
  if (given < needed)
    fail(TE_INVALID_ARGUMENT, "the ", name, " arena has ", given, " bytes, but needs ", needed);
  if (!isAligned(arena, TE_ARENA_ALIGNMENT))
    fail(TE_INVALID_ARGUMENT, "the ", name, " arena is not aligned to ", int{TE_ARENA_ALIGNMENT},
         " bytes");
  return {static_cast<std::byte *>(arena) + range.offset, static_cast<size_t>(range.bytes)};
}

void runCommand(Backend &backend, const format::Command &command, const Frame &frame,
                const te_run_args &args) {
  if (!args.before_command) {
    backend.schedule(command, frame);
  } else if (!format::isEvent(command)) {
    args.before_command(args.user_data, command.label()->c_str());
    backend.execute(command, frame);
  }
}

} // namespace

void Backend::schedule(const format::Command &command, const Frame &frame) {
  if (!format::isEvent(command))
    execute(command, frame);
}

void Backend::execute(const format::Command &command, const Frame &frame) {
  if (const format::Launch *kernel = command.action_as_Launch()) {
    if (frame.sizes[kernel->blocks()] > 0)
      launch(*kernel, frame);
  } else if (const format::Zero *clear = command.action_as_Zero()) {
    const flatbuffers::Vector<uint32_t> &buffers = *clear->buffers();
    const std::span first = frame.buffers[buffers[0]];
    const std::span last = frame.buffers[buffers[buffers.size() - 1]];
    if (const int64_t bytes = last.data() + last.size() - first.data(); bytes > 0)
      zero(first.data(), 1, bytes, bytes, frame);
  } else if (const format::Gemm *product = command.action_as_Gemm()) {
    multiply(*product, frame);
  } else if (const format::Collective *collective = command.action_as_Collective()) {
    communicate(*collective, frame);
  } else {
    attention(*command.action_as_Attention(), frame);
  }
}

void Backend::multiply(const format::Gemm &command, const Frame &frame) {
  const int64_t m = frame.sizes[command.m()], n = frame.sizes[command.n()];
  if (m == 0 || n == 0 || frame.sizes[command.k()] == 0) {
    zeroMatrix(*command.result(), m, n, frame);
    return;
  }
  for (const GemmSteps::Step &step : GemmSteps(command, frame.sizes)) {
    if (const auto *call = std::get_if<GemmCall>(&step))
      gemm(*call, frame);
    else
      copy(std::get<RowCopy>(step), frame);
  }
}

void Backend::attention(const format::Attention &attention, const Frame &frame) {
  for (const format::Launch *kernel : *attention.generic())
    if (frame.sizes[kernel->blocks()] > 0)
      launch(*kernel, frame);
}

void Backend::communicate(const format::Collective &, const Frame &) {
  fail(TE_UNAVAILABLE, "this device has no peers");
}

int64_t Backend::getRank(uint32_t) const { fail(TE_UNAVAILABLE, "this device has no peers"); }

void Backend::zeroMatrix(const format::Matrix &matrix, int64_t rows, int64_t columns,
                         const Frame &frame) {
  const int64_t elementBytes = format::getBytes(matrix.type(), 1);
  if (rows > 0 && columns > 0)
    zero(frame.resolve(&matrix), rows, columns * elementBytes, matrix.pitch() * elementBytes,
         frame);
}

Executor::Executor(std::shared_ptr<const Artifact> source, Backend &backend)
    : artifact(std::move(source)), backend(backend), sizes(artifact->getProgram()),
      saved(artifact->getProgram(), sizes) {
  for (const format::Entry *entry : *artifact->getProgram().entries())
    buffers.resize(std::max<size_t>(buffers.size(), entry->buffers()->size()));
  backend.prepare(sizes);
  prepared = true;
}

void Executor::prepare(std::span<const int64_t> dimensions) {
  if (prepared && std::ranges::equal(dimensions, sizes.getDimensions()))
    return;
  sizes.assign(dimensions);
  saved.assign(sizes);
  prepared = false;
  backend.prepare(sizes);
  prepared = true;
}

std::span<std::byte> Executor::bindPiece(const format::Piece &piece, int64_t bytes) const {
  const int64_t ranks = artifact->getProgram().groups()->Get(piece.group())->ranks();
  const int64_t start = (backend.getRank(piece.group()) + piece.shift()) % ranks * piece.step();
  const std::span whole = buffers[piece.buffer()];
  if (start + bytes > std::ssize(whole))
    fail(TE_INVALID_ARGUMENT, "a tensor that ranks share out must have its full size");
  return whole.subspan(start, bytes);
}

void Executor::bindBuffers(const format::Entry &entry, const te_run_args &args) {
  const format::Program &program = artifact->getProgram();
  if (args.num_tensors != program.tensors()->size())
    fail(TE_INVALID_ARGUMENT, "got ", args.num_tensors, " tensors for a program with ",
         program.tensors()->size());
  auto bound = buffers.begin();
  for (const format::Buffer *buffer : *entry.buffers()) {
    if (buffer->space() == format::Space::Tensor)
      *bound++ = bindTensor(*program.tensors()->Get(buffer->place()), args.tensors[buffer->place()],
                            sizes);
    else if (buffer->space() == format::Space::Piece)
      *bound++ = bindPiece(*entry.pieces()->Get(buffer->place()), buffer->bytes());
    else if (buffer->space() == format::Space::Saved)
      *bound++ = bindInArena(saved.locate(*buffer), "saved", args.saved, args.saved_bytes,
                             saved.getBytes());
    else
      *bound++ = bindInArena({buffer->place(), buffer->bytes()}, "workspace", args.workspace,
                             args.workspace_bytes, program.workspace_bytes());
  }
}

void Executor::run(size_t index, const te_run_args &args) {
  const auto &entries = *artifact->getProgram().entries();
  if (index >= entries.size())
    fail(TE_INVALID_ARGUMENT, "there is no entry ", index, " in a program with ", entries.size());
  const format::Entry &entry = *entries[index];

  auto runCommands = [&] {
    if ((args.flags & ~uint32_t{TE_RUN_RECORD | TE_RUN_SKIP_TRANSFERS | TE_RUN_REPLAY}) != 0)
      fail(TE_INVALID_ARGUMENT, "unknown run flags ", args.flags);
    if (!args.sizes && args.num_sizes > 0)
      fail(TE_INVALID_ARGUMENT, "sizes is NULL");
    if (!args.tensors && args.num_tensors > 0)
      fail(TE_INVALID_ARGUMENT, "tensors is NULL");
    prepare({args.sizes, args.num_sizes});
    bindBuffers(entry, args);

    const Frame frame{sizes, std::span(buffers).first(entry.buffers()->size()), args.stream,
                      (args.flags & TE_RUN_RECORD) != 0, (args.flags & TE_RUN_SKIP_TRANSFERS) != 0};
    backend.beginEntry(entry, frame);
    auto endEntry = [](Backend *running) { running->endEntry(); };
    const std::unique_ptr<Backend, decltype(endEntry)> running(&backend, endEntry);
    if ((args.flags & TE_RUN_REPLAY) != 0 && !args.before_command && backend.replay(entry, frame))
      return;
    try {
      for (const format::Command *command : *entry.commands())
        withContext([&] { runCommand(backend, *command, frame, args); }, "command '",
                    command->label()->c_str(), "'");
    } catch (...) {
      backend.abandonEntry();
      throw;
    }
  };
  withContext(runCommands, entry.name()->c_str());
}

} // namespace te::runtime
