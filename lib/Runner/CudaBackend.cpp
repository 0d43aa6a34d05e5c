#include "Errors.h"
#include "runtime/core/Error.h"
#include "runtime/cuda/Driver.h"
#include "te/Driver/Compiler.h"
#include "te/Runner/Backend.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using namespace mlir::te::runner;
namespace runtime = ::te::runtime;

/// Calls `body`, and returns the failure that it throws or returns.
template <class Body>
static auto catchFailure(Body body) -> decltype(body()) {
  try {
    return body();
  } catch (const runtime::Error &error) {
    return fail("{0}{1}", error.what(),
                error.getCode() == TE_UNAVAILABLE ? "; --device cpu runs the interpreter" : "");
  }
}

/// Throws a failed status, as the driver's wrapper does.
static void require(te_status *status) {
  runtime::Owned<te_status *> owner(status, te_status_destroy);
  if (status)
    throw runtime::Error(te_status_code(status), te_status_message(status));
}

namespace {

/// Each tensor is an allocation of exactly its size, so that compute-sanitizer sees overruns. What
/// an entry has to write is poisoned before it runs, so that a missing store or a read of stale
/// memory shows as a NaN.
class CudaBackend : public Backend {
public:
  CudaBackend(const Program &source, LiveSizes liveSizes) : sizes(std::move(liveSizes)) {
    openArtifact(source);
    const te_artifact_info &info = *te_artifact_describe(artifact.get());
    MLIRContext *context = source.module->getContext();
    for (size_t index : llvm::seq(info.num_dimensions)) {
      const te_dimension_info &dimension = *te_artifact_dimension(artifact.get(), index);
      dimensions.push_back(sizes.lookup(StringAttr::get(context, dimension.name)));
    }

    te_program *loaded = nullptr;
    require(te_program_load(artifact.get(), /*flags=*/0, &loaded));
    program = {loaded, te_program_destroy};
    require(te_program_prepare(program.get(), dimensions.data(), dimensions.size()));
    for (StringRef line : llvm::split(te_program_fallbacks(program.get()), '\n'))
      if (!line.empty())
        note(line);

    for (size_t index : llvm::seq(info.num_tensors)) {
      size_t bytes = 0;
      require(te_artifact_tensor_bytes(artifact.get(), index, dimensions.data(), dimensions.size(),
                                       &bytes));
      pointers.push_back(tensors.emplace_back(allocate(bytes)).data.get());
    }
    saved = allocate(info.saved_bytes);
    workspace = allocate(info.workspace_bytes);
  }

  llvm::Error write(const ProgramTensor &tensor, const Tensor &value) override {
    return catchFailure([&]() -> llvm::Error {
      const Allocation &target = find(tensor);
      Bytes stored = store(tensor, sizes, value);
      if (size_t bytes = std::min(stored.size(), target.bytes))
        TE_CHECKED(driver, cuMemcpyHtoDAsync, target.getAddress(), stored.data(), bytes,
                   stream.get());
      synchronize();
      return llvm::Error::success();
    });
  }

  llvm::Expected<Tensor> read(const ProgramTensor &tensor) override {
    return catchFailure([&]() -> llvm::Expected<Tensor> {
      const Allocation &source = find(tensor);
      Bytes stored(getStoredBytes(tensor, sizes), kPoison);
      if (size_t bytes = std::min(stored.size(), source.bytes))
        TE_CHECKED(driver, cuMemcpyDtoHAsync, stored.data(), source.getAddress(), bytes,
                   stream.get());
      synchronize();
      return load(tensor, sizes, stored);
    });
  }

  llvm::Error run(StringRef name, bool record) override {
    return catchFailure([&]() -> llvm::Error {
      size_t entry = 0;
      require(te_artifact_find_entry(artifact.get(), name.str().c_str(), &entry));
      if (!measuring)
        poisonResults(*te_artifact_entry(artifact.get(), entry));
      te_run_args arguments{.stream = stream.get(),
                            .tensors = pointers.data(),
                            .num_tensors = pointers.size(),
                            .sizes = dimensions.data(),
                            .num_sizes = dimensions.size(),
                            .saved = saved.data.get(),
                            .saved_bytes = saved.bytes,
                            .workspace = workspace.data.get(),
                            .workspace_bytes = workspace.bytes,
                            .flags = record ? uint32_t(TE_RUN_RECORD) : 0};
      require(te_program_run(program.get(), entry, &arguments));
      if (!measuring)
        runtime::withContext([&] { synchronize(); }, "running ", name);
      return llvm::Error::success();
    });
  }

  llvm::Expected<double> measure(function_ref<llvm::Error()> work) override {
    return catchFailure([&]() -> llvm::Expected<double> {
      llvm::SaveAndRestore scope(measuring, true);
      runtime::Owned<CUevent> start = driver.createEvent();
      runtime::Owned<CUevent> end = driver.createEvent();
      TE_CHECKED(driver, cuEventRecord, start.get(), stream.get());
      if (llvm::Error error = work())
        return error;
      TE_CHECKED(driver, cuEventRecord, end.get(), stream.get());
      synchronize();
      float milliseconds = 0;
      TE_CHECKED(driver, cuEventElapsedTime, &milliseconds, start.get(), end.get());
      return milliseconds / 1e3;
    });
  }

private:
  struct Allocation {
    runtime::Owned<void *> data;
    size_t bytes = 0;

    CUdeviceptr getAddress() const { return runtime::toDevicePointer(data.get()); }
  };

  void openArtifact(const Program &source) {
    std::string compiled;
    if (source.artifact.empty()) {
      llvm::Expected<Compilation> compilation =
          compileAsIs(source.module, *source.options, *createNvrtcCompiler());
      if (!compilation)
        throw runtime::Error(TE_INVALID_ARGUMENT, llvm::toString(compilation.takeError()));
      compiled = std::move(compilation->artifact);
    }
    StringRef bytes = source.artifact.empty() ? StringRef(compiled) : source.artifact;
    te_artifact *opened = nullptr;
    require(te_artifact_open_bytes(bytes.data(), bytes.size(), &opened));
    artifact = {opened, te_artifact_destroy};
  }

  Allocation allocate(size_t bytes) {
    Allocation allocation{driver.allocate(bytes), bytes};
    poison(allocation);
    return allocation;
  }

  void poison(const Allocation &allocation) {
    if (allocation.bytes)
      TE_CHECKED(driver, cuMemsetD8Async, allocation.getAddress(), uint8_t(kPoison),
                 allocation.bytes, stream.get());
  }

  void poisonResults(const te_entry_info &entry) {
    poison(workspace);
    if (entry.name == kForwardEntry)
      poison(saved);
    for (uint32_t index : ArrayRef(entry.writes, entry.num_writes))
      if (!llvm::is_contained(ArrayRef(entry.reads, entry.num_reads), index) &&
          te_artifact_tensor(artifact.get(), index)->role != TE_ROLE_STATE)
        poison(tensors[index]);
  }

  const Allocation &find(const ProgramTensor &tensor) const {
    size_t index = 0;
    require(te_artifact_find_tensor(artifact.get(), tensor.name.c_str(), &index));
    return tensors[index];
  }

  void synchronize() { TE_CHECKED(driver, cuStreamSynchronize, stream.get()); }

  LiveSizes sizes;
  std::vector<int64_t> dimensions;
  runtime::Driver driver;
  runtime::Owned<CUstream> stream = driver.createStream();
  runtime::Owned<te_artifact *> artifact;
  runtime::Owned<te_program *> program;
  std::vector<Allocation> tensors;
  std::vector<void *> pointers;
  Allocation saved;
  Allocation workspace;
  bool measuring = false;
};

} // namespace

Device runner::getCudaDevice() {
  return {"cuda", [](const Program &program, const LiveSizes &sizes) {
            return catchFailure([&]() -> llvm::Expected<std::unique_ptr<Backend>> {
              return std::make_unique<CudaBackend>(program, sizes);
            });
          }};
}
