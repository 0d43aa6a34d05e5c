// te-host-run: te-run for the generated kernels and the real plan, on the CPU.

#include "HostCompiler.h"
#include "SimulatedDevice.h"
#include "runtime/core/Error.h"
#include "te/Driver/Compiler.h"
#include "te/Runner/Backend.h"
#include "llvm/ADT/StringExtras.h"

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

class HostBackend final : public Backend {
public:
  HostBackend(StringRef file, const LiveSizes &live)
      : artifact(runtime::Artifact::fromBytes(llvm::arrayRefFromStringRef(file))),
        program(artifact->getProgram()), device(program), executor(artifact, device), live(live),
        dimensions(program.dimensions()->size()) {
    for (auto [name, size] : live)
      dimensions[findByName(*program.dimensions(), name)] = size;
    runtime::Sizes sizes(program);
    sizes.assign(dimensions);
    // Each is an allocation of exactly its live size, so that the sanitizer fences it.
    for (const format::Tensor *tensor : *program.tensors())
      tensors.emplace_back(sizes[tensor->bytes()], kPoison);
  }

  Error write(const ProgramTensor &tensor, const Tensor &value) override {
    return catchErrors([&] { llvm::copy(store(tensor, live, value), find(tensor).begin()); });
  }

  Expected<Tensor> read(const ProgramTensor &tensor) override {
    llvm::ArrayRef<std::byte> stored;
    if (Error error = catchErrors([&] { stored = find(tensor); }))
      return error;
    return load(tensor, live, stored);
  }

  Error run(StringRef entry, bool record) override {
    return catchErrors([&] { run(findByName(*program.entries(), entry), record); });
  }

private:
  Bytes &find(const ProgramTensor &tensor) {
    Bytes &bytes = tensors[findByName(*program.tensors(), tensor.name)];
    if (int64_t needed = getStoredBytes(tensor, live); needed != std::ssize(bytes))
      runtime::fail(TE_INVALID_ARTIFACT, "the plan gives '", tensor.name, "' ", bytes.size(),
                    " bytes, not ", needed);
    return bytes;
  }

  /// Holds the entry to its lists: it gets no other tensors, and may not change what it only reads.
  void run(size_t index, bool record) {
    const format::Entry &entry = *program.entries()->Get(index);
    std::vector<void *> pointers(tensors.size());
    std::map<unsigned, Bytes> readOnly;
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
    for (const auto &[tensor, before] : readOnly)
      if (tensors[tensor] != before)
        runtime::fail(TE_DEVICE_ERROR, entry.name()->c_str(), " changed '",
                      program.tensors()->Get(tensor)->name()->c_str(), "', which it only reads");
  }

  std::shared_ptr<const runtime::Artifact> artifact;
  const format::Program &program;
  host::SimulatedDevice device;
  runtime::Executor executor;
  LiveSizes live;
  std::vector<int64_t> dimensions;
  std::vector<Bytes> tensors;
};

Expected<std::unique_ptr<Backend>> openHost(const Program &program, const LiveSizes &sizes) {
  if (!program.artifact.empty())
    return llvm::createStringError("an artifact holds code for a GPU; give its source instead");
  host::HostCompiler kernelCompiler;
  auto compiled = mlir::te::compileAsIs(program.module, *program.options, kernelCompiler);
  if (!compiled)
    return compiled.takeError();
  std::unique_ptr<Backend> backend;
  if (Error error =
          catchErrors([&] { backend = std::make_unique<HostBackend>(compiled->artifact, sizes); }))
    return error;
  return backend;
}

} // namespace

int main(int argc, char **argv) { return runMain(argc, argv, {Device{"host", &openHost}}); }
