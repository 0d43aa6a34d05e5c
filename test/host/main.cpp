// te-host-run: te-run for the generated kernels and the real plan, on the CPU.

#include "HostCompiler.h"
#include "Queues.h"
#include "runtime/core/Error.h"
#include "te/Driver/Compiler.h"
#include "te/Runner/DeviceLayout.h"
#include "llvm/ADT/StringExtras.h"

#include <deque>

using namespace te;
using namespace mlir::te::runner;
using llvm::Error;
using llvm::Expected;
using llvm::StringRef;
using mlir::te::ProgramTensor;
using mlir::te::interpreter::Bytes;

namespace {

/// The runtime throws, and the runner takes no exceptions.
Error catchErrors(llvm::function_ref<void()> work) {
  try {
    work();
    return Error::success();
  } catch (const runtime::Error &error) {
    return llvm::createStringError(StringRef(error.what()));
  }
}

template <class Table>
size_t findByName(const flatbuffers::Vector<flatbuffers::Offset<Table>> &tables, StringRef name) {
  for (unsigned index = 0; index < tables.size(); ++index)
    if (name == tables[index]->name()->c_str())
      return index;
  runtime::fail(TE_INVALID_ARTIFACT, "the plan has no '", name.str(), "'");
}

/// One simulated GPU with its tensors.
class Rank {
public:
  Rank(const std::shared_ptr<const runtime::Artifact> &artifact, std::vector<int64_t> places,
       const LiveSizes &live)
      : program(artifact->getProgram()), device(program, std::move(places)),
        executor(artifact, device), live(live), dimensions(program.dimensions()->size()) {
    for (auto [name, size] : live)
      dimensions[findByName(*program.dimensions(), name)] = size;
    runtime::Sizes sizes(program);
    sizes.assign(dimensions);
    // Each is an allocation of exactly its live size, so that the sanitizer fences it.
    for (const format::Tensor *tensor : *program.tensors())
      tensors.emplace_back(sizes[tensor->bytes()], kPoison);
  }

  host::SimulatedDevice &getDevice() { return device; }

  void write(const ProgramTensor &tensor, const Tensor &value) {
    llvm::copy(store(tensor, live, value), find(tensor).begin());
  }

  Tensor read(const ProgramTensor &tensor) { return load(tensor, live, find(tensor)); }

  /// Holds the entry to its lists: it gets no other tensors, and may not change what it only reads.
  void enqueue(size_t index, bool record) {
    const format::Entry &entry = *program.entries()->Get(index);
    std::vector<void *> pointers(tensors.size());
    readOnly.clear();
    for (unsigned tensor : *entry.reads()) {
      pointers[tensor] = tensors[tensor].data();
      readOnly[tensor] = tensors[tensor];
    }
    for (unsigned tensor : *entry.writes()) {
      pointers[tensor] = tensors[tensor].data();
      readOnly.erase(tensor);
    }
    executor.run(index, {.tensors = pointers.data(),
                         .num_tensors = pointers.size(),
                         .sizes = dimensions.data(),
                         .num_sizes = dimensions.size(),
                         .saved = device.getSaved().data(),
                         .saved_bytes = device.getSaved().size(),
                         .workspace = device.getWorkspace().data(),
                         .workspace_bytes = device.getWorkspace().size(),
                         .flags = record ? uint32_t{TE_RUN_RECORD} : 0});
  }

  void checkReadOnly(StringRef entry) const {
    for (const auto &[tensor, before] : readOnly)
      if (tensors[tensor] != before)
        runtime::fail(TE_DEVICE_ERROR, entry.str(), " changed '",
                      program.tensors()->Get(tensor)->name()->c_str(), "', which it only reads");
  }

private:
  Bytes &find(const ProgramTensor &tensor) {
    Bytes &bytes = tensors[findByName(*program.tensors(), tensor.name)];
    if (int64_t needed = getStoredBytes(tensor, live); needed != std::ssize(bytes))
      runtime::fail(TE_INVALID_ARTIFACT, "the plan gives '", tensor.name, "' ", bytes.size(),
                    " bytes, not ", needed);
    return bytes;
  }

  const format::Program &program;
  host::SimulatedDevice device;
  runtime::Executor executor;
  LiveSizes live;
  std::vector<int64_t> dimensions;
  std::vector<Bytes> tensors;
  std::map<unsigned, Bytes> readOnly;
};

class HostBackend final : public Backend {
public:
  HostBackend(StringRef file, const Shards &shards, const LiveSizes &live)
      : artifact(runtime::Artifact::fromBytes(llvm::arrayRefFromStringRef(file))), shards(shards) {
    for (int64_t rank : llvm::seq(shards.getRanks())) {
      std::vector<int64_t> places;
      for (mlir::te::RankGroupAttr group : shards.getGrid().getGroups())
        places.push_back(shards.getGrid().getRank(rank, group));
      devices.push_back(&ranks.emplace_back(artifact, places, live).getDevice());
    }
  }

  Error write(const ProgramTensor &tensor, const Tensor &value) override {
    if (Error error = catchUp())
      return error;
    return catchErrors([&] {
      for (auto [index, rank] : llvm::enumerate(ranks))
        rank.write(shards.getLocal(tensor), shards.take(tensor, value, int64_t(index)));
    });
  }

  Expected<Tensor> read(const ProgramTensor &tensor) override {
    if (Error error = catchUp())
      return error;
    std::vector<Tensor> values;
    if (Error error = catchErrors([&] {
          for (Rank &rank : ranks)
            values.push_back(rank.read(shards.getLocal(tensor)));
        }))
      return error;
    return shards.join(tensor, values);
  }

  Error run(StringRef entry, bool record) override {
    if (Error error = catchUp())
      return error;
    const format::Program &program = artifact->getProgram();
    return catchErrors([&] {
      for (Rank &rank : ranks)
        rank.enqueue(findByName(*program.entries(), entry), record);
      runtime::withContext([&] { host::drainQueues(program, devices); }, entry.str());
      for (const Rank &rank : ranks)
        rank.checkReadOnly(entry);
    });
  }

  /// Like a GPU, it is behind the host: commands run only once something waits for them.
  Expected<Submission> submit(std::vector<Command> commands) override {
    auto done = std::make_shared<Submission>();
    queued.emplace_back(std::move(commands), done);
    return Submission{/*isDone=*/false, [this, done]() -> Expected<Completion> {
                        if (Error error = catchUp(done.get()))
                          return error;
                        return done->wait();
                      }};
  }

private:
  /// Runs the queue up to `last`, or else all of it.
  Error catchUp(const Submission *last = nullptr) {
    // The commands call back into this class, and must find the queue empty.
    auto rest = std::exchange(queued, {});
    for (; !rest.empty() && (!last || !last->isDone); rest.pop_front())
      if (Error error = Backend::submit(rest.front().first).moveInto(*rest.front().second))
        return error;
    queued = std::move(rest);
    return Error::success();
  }

  std::deque<std::pair<std::vector<Command>, std::shared_ptr<Submission>>> queued;
  std::shared_ptr<const runtime::Artifact> artifact;
  const Shards &shards;
  std::deque<Rank> ranks;
  std::vector<host::SimulatedDevice *> devices;
};

Expected<std::unique_ptr<Backend>> openHost(const Program &program, const LiveSizes &sizes) {
  if (!program.artifact.empty())
    return llvm::createStringError("an artifact holds code for a GPU; give its source instead");
  host::HostCompiler kernelCompiler;
  auto compiled = mlir::te::compileAsIs(program.module, *program.options, kernelCompiler);
  if (!compiled)
    return compiled.takeError();
  std::unique_ptr<Backend> backend;
  if (Error error = catchErrors([&] {
        backend = std::make_unique<HostBackend>(compiled->artifact, program.shards, sizes);
      }))
    return error;
  return backend;
}

} // namespace

int main(int argc, char **argv) { return runMain(argc, argv, {Device{"host", &openHost}}); }
