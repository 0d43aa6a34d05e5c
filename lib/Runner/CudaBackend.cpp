#include "Errors.h"
#include "Launcher.h"
#include "RunArguments.h"
#include "runtime/core/Error.h"
#include "runtime/cuda/Driver.h"
#include "te/Driver/Compiler.h"
#include "te/Runner/DeviceLayout.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/SaveAndRestore.h"

#include <deque>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using namespace mlir::te::runner;
namespace runtime = ::te::runtime;
using runtime::throwIfFailed;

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

template <class Value>
static Value require(llvm::Expected<Value> value) {
  if (!value)
    throw runtime::Error(TE_PEER_ERROR, llvm::toString(value.takeError()));
  return std::move(*value);
}

static double inGiB(size_t bytes) { return double(bytes) / (1 << 30); }

static std::optional<Launcher> findPeers(const Program &program) {
  if (program.shards.getRanks() == 1 || program.peers.alone)
    return std::nullopt;
  return require(Launcher::join(program.shards.getRanks(), program.peers));
}

namespace {

/// Each tensor is an allocation of exactly its size, so that compute-sanitizer sees overruns. What
/// an entry has to write is poisoned before it runs, so that a missing store or a read of stale
/// memory shows as a NaN.
class CudaBackend final : public Backend {
public:
  CudaBackend(const Program &source, LiveSizes liveSizes)
      : shards(source.shards), peers(source.peers), sizes(std::move(liveSizes)),
        launcher(findPeers(source)), driver(launcher ? int(launcher->getLocalRank()) : 0) {
    openArtifact(source);
    const te_artifact_info &info = *te_artifact_describe(artifact.get());
    MLIRContext *context = source.module->getContext();
    for (size_t index : llvm::seq(info.num_dimensions)) {
      const te_dimension_info &dimension = *te_artifact_dimension(artifact.get(), index);
      dimensions.push_back(sizes.lookup(StringAttr::get(context, dimension.name)));
    }

    te_program *loaded = nullptr;
    throwIfFailed(te_program_load(artifact.get(), peers.alone ? TE_LOAD_ALONE : 0, &loaded));
    program = {loaded, te_program_destroy};
    if (info.num_groups > 0 && !peers.alone)
      connect();
    throwIfFailed(te_program_prepare(program.get(), dimensions.data(), dimensions.size()));
    for (StringRef line : llvm::split(te_program_fallbacks(program.get()), '\n'))
      if (!line.empty() && reports())
        note(line);

    allocateAll(info);
  }

  llvm::Error write(const ProgramTensor &tensor, const Tensor &value) override {
    return catchFailure([&]() -> llvm::Error {
      const Allocation &target = find(tensor);
      Bytes stored = store(shards.getLocal(tensor), sizes, shards.take(tensor, value, getRank()));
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
      const ProgramTensor &local = shards.getLocal(tensor);
      Bytes stored(getStoredBytes(local, sizes), kPoison);
      if (size_t bytes = std::min(stored.size(), source.bytes))
        TE_CHECKED(driver, cuMemcpyDtoHAsync, stored.data(), source.getAddress(), bytes,
                   stream.get());
      synchronize();
      std::vector<Tensor> values;
      for (const std::string &bytes : gather(ArrayRef(stored)))
        values.push_back(
            load(local, sizes, {reinterpret_cast<const std::byte *>(bytes.data()), bytes.size()}));
      return shards.join(tensor, values);
    });
  }

  llvm::Error run(StringRef name, bool record) override {
    return catchFailure([&]() -> llvm::Error {
      size_t entry = findEntry(name);
      if (!measuring)
        poisonResults(*te_artifact_entry(artifact.get(), entry));
      launch(entry, record);
      if (!measuring)
        runtime::withContext([&] { synchronize(); }, "running ", name);
      return llvm::Error::success();
    });
  }

  /// Nothing is poisoned here, since that would slow a training run down.
  llvm::Expected<Submission> submit(std::vector<Command> commands) override {
    // Ranks exchange what they read through the host.
    if (shards.getRanks() > 1)
      return Backend::submit(std::move(commands));
    return catchFailure([&]() -> llvm::Expected<Submission> {
      Staging &staging = takeStaging(llvm::sum_of(
          llvm::map_range(commands, [&](const Command &each) { return getStagedBytes(each); })));
      TE_CHECKED(driver, cuEventRecord, staging.start.get(), stream.get());
      auto *place = static_cast<std::byte *>(staging.data.get());
      for (const Command &command : commands) {
        enqueue(command, place);
        if (const auto *read = std::get_if<ReadCommand>(&command))
          staging.reads.emplace_back(read->tensor, place);
        place += getStagedBytes(command);
      }
      TE_CHECKED(driver, cuEventRecord, staging.end.get(), stream.get());
      return Submission{/*isDone=*/false, [this, &staging] {
                          return catchFailure(
                              [&]() -> llvm::Expected<Completion> { return complete(staging); });
                        }};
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
      // All ranks take the slowest one's time, and so repeat their work equally often.
      for (const std::string &bytes : gather(ArrayRef(milliseconds))) {
        float theirs = 0;
        std::memcpy(&theirs, bytes.data(), sizeof(theirs));
        milliseconds = std::max(milliseconds, theirs);
      }
      return milliseconds / 1e3;
    });
  }

  bool reports() const override { return getRank() == 0; }

private:
  /// The host memory of one submission. It is pinned, since other memory makes a copy wait.
  struct Staging {
    runtime::Owned<CUevent> start, end;
    runtime::Owned<void *> data;
    size_t bytes = 0;
    std::vector<std::pair<const ProgramTensor *, const std::byte *>> reads;
    bool isTaken = false;
  };

  Staging &takeStaging(size_t bytes) {
    auto found = llvm::find_if(
        stagings, [&](const Staging &each) { return !each.isTaken && each.bytes >= bytes; });
    Staging &staging = found != stagings.end()
                           ? *found
                           : stagings.emplace_back(
                                 Staging{.start = driver.createEvent(),
                                         .end = driver.createEvent(),
                                         .data = driver.allocatePinned(std::max<size_t>(bytes, 1)),
                                         .bytes = bytes});
    staging.reads.clear();
    staging.isTaken = true;
    return staging;
  }

  size_t getStagedBytes(const Command &command) const {
    if (const auto *write = std::get_if<WriteCommand>(&command))
      return getStoredBytes(*write->tensor, sizes);
    const auto *read = std::get_if<ReadCommand>(&command);
    return read ? getStoredBytes(*read->tensor, sizes) : 0;
  }

  void enqueue(const Command &command, std::byte *staged) {
    if (const auto *call = std::get_if<RunCommand>(&command)) {
      launch(findEntry(call->entry), call->record);
    } else if (const auto *write = std::get_if<WriteCommand>(&command)) {
      const Allocation &target = find(*write->tensor);
      llvm::copy(store(*write->tensor, sizes, write->value), staged);
      if (size_t bytes = std::min(getStagedBytes(command), target.bytes))
        TE_CHECKED(driver, cuMemcpyHtoDAsync, target.getAddress(), staged, bytes, stream.get());
    } else {
      const Allocation &source = find(*std::get<ReadCommand>(command).tensor);
      if (size_t bytes = std::min(getStagedBytes(command), source.bytes))
        TE_CHECKED(driver, cuMemcpyDtoHAsync, staged, source.getAddress(), bytes, stream.get());
    }
  }

  Completion complete(Staging &staging) {
    TE_CHECKED(driver, cuEventSynchronize, staging.end.get());
    float milliseconds = 0;
    TE_CHECKED(driver, cuEventElapsedTime, &milliseconds, staging.start.get(), staging.end.get());
    Completion done{.seconds = milliseconds / 1e3};
    for (auto [tensor, staged] : staging.reads)
      done.values.push_back(load(*tensor, sizes, {staged, size_t(getStoredBytes(*tensor, sizes))}));
    staging.isTaken = false;
    return done;
  }

  size_t findEntry(StringRef name) const {
    size_t entry = 0;
    throwIfFailed(te_artifact_find_entry(artifact.get(), name.str().c_str(), &entry));
    return entry;
  }

  void launch(size_t entry, bool record) {
    te_run_args arguments =
        getRunArguments(stream.get(), pointers, dimensions, saved, workspace, record);
    throwIfFailed(te_program_run(program.get(), entry, &arguments));
  }

  void openArtifact(const Program &source) {
    std::string compiled;
    if (source.artifact.empty()) {
      llvm::Expected<Compilation> compilation =
          compileAsIs(source.module, *source.options, *createNvrtcCompiler());
      if (!compilation)
        throw runtime::Error(TE_INVALID_ARGUMENT, llvm::toString(compilation.takeError()));
      compiled = std::move(compilation->artifact);
      for (const RemarkReport &remark : compilation->report.remarks)
        if (reports())
          note(remark.location + (remark.location.empty() ? "" : ": ") + remark.message);
    }
    StringRef bytes = source.artifact.empty() ? StringRef(compiled) : source.artifact;
    te_artifact *opened = nullptr;
    throwIfFailed(te_artifact_open_bytes(bytes.data(), bytes.size(), &opened));
    artifact = {opened, te_artifact_destroy};
  }

  int64_t getRank() const { return launcher ? launcher->getRank() : 0; }

  /// The bytes of every rank, each as many as here. Alone, the others are taken to hold the same.
  template <class Element>
  std::vector<std::string> gather(ArrayRef<Element> own) {
    StringRef bytes(reinterpret_cast<const char *>(own.data()), own.size() * sizeof(Element));
    if (!launcher)
      return std::vector(shards.getRanks(), bytes.str());
    std::vector<std::string> all = require(launcher->gather(bytes));
    if (llvm::any_of(all, [&](const std::string &other) { return other.size() != bytes.size(); }))
      runtime::fail(TE_PEER_ERROR,
                    "the ranks hold different programs, or were given different options");
    return all;
  }

  /// The first rank of each group makes its id.
  void connect() {
    using Id = std::array<char, TE_UNIQUE_ID_BYTES>;
    const RankGrid &grid = shards.getGrid();
    std::vector<Id> ids(grid.getGroups().size());
    for (auto [group, id] : llvm::zip_equal(grid.getGroups(), ids))
      if (grid.getRank(getRank(), group) == 0)
        throwIfFailed(te_communicator_unique_id(id.data()));
    std::vector<std::string> all = gather(ArrayRef(ids));

    std::vector<te_communicator *> handles;
    for (auto [index, group] : llvm::enumerate(grid.getGroups())) {
      const char *id = &all[grid.getMembers(getRank(), group).front()][index * sizeof(Id)];
      const te_group_info *info = te_artifact_group(artifact.get(), index);
      throwIfFailed(te_communicator_create(id, int32_t(grid.getRank(getRank(), group)),
                                           int32_t(group.getSize()), info ? info->max_blocks : 0,
                                           peers.timeout, &handles.emplace_back()));
      communicators.emplace_back(handles.back(), te_communicator_destroy);
    }
    throwIfFailed(te_program_connect(program.get(), handles.data(), handles.size()));
  }

  void allocateAll(const te_artifact_info &info) {
    std::vector<size_t> tensorBytes(info.num_tensors);
    for (auto [index, bytes] : llvm::enumerate(tensorBytes))
      throwIfFailed(te_artifact_tensor_bytes(artifact.get(), index, dimensions.data(),
                                             dimensions.size(), &bytes));
    std::string needs = llvm::formatv(
        "the card must hold {0:f1} GiB of tensors, and {1:f1} GiB of saved values and workspace, "
        "which shrink with the bounds and with --save minimal",
        inGiB(llvm::sum_of(tensorBytes)), inGiB(info.saved_bytes + info.workspace_bytes));
    runtime::withContext(
        [&] {
          for (size_t bytes : tensorBytes)
            pointers.push_back(tensors.emplace_back(allocate(bytes)).data.get());
          saved = allocate(info.saved_bytes);
          workspace = allocate(info.workspace_bytes);
        },
        needs);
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
    throwIfFailed(te_artifact_find_tensor(artifact.get(), tensor.name.c_str(), &index));
    return tensors[index];
  }

  void synchronize() {
    TE_CHECKED(driver, cuStreamSynchronize, stream.get());
    for (const auto &communicator : communicators)
      throwIfFailed(te_communicator_check(communicator.get()));
  }

  const Shards &shards;
  const PeerOptions &peers;
  LiveSizes sizes;
  std::vector<int64_t> dimensions;
  std::optional<Launcher> launcher;
  runtime::Driver driver;
  runtime::Owned<CUstream> stream = driver.createStream();
  runtime::Owned<te_artifact *> artifact;
  std::vector<runtime::Owned<te_communicator *>> communicators;
  runtime::Owned<te_program *> program;
  std::vector<Allocation> tensors;
  std::vector<void *> pointers;
  Allocation saved;
  Allocation workspace;
  std::deque<Staging> stagings;
  bool measuring = false;
};

} // namespace

static llvm::Expected<std::unique_ptr<Backend>> openCuda(const Program &program,
                                                         const LiveSizes &sizes) {
  return catchFailure([&]() -> llvm::Expected<std::unique_ptr<Backend>> {
    return std::make_unique<CudaBackend>(program, sizes);
  });
}

static llvm::Error checkRoom(int64_t bytes) {
  return catchFailure([&]() -> llvm::Error {
    runtime::Driver driver(0);
    std::string needs = llvm::formatv("the card must hold {0:f1} GiB for the model's parameters, "
                                      "gradients and state alone",
                                      inGiB(bytes));
    runtime::withContext([&] { driver.allocate(bytes); }, needs);
    return llvm::Error::success();
  });
}

Device runner::getCudaDevice() { return {"cuda", openCuda, checkRoom}; }
