#include "te/Runner/CudaTimer.h"

#include "Errors.h"
#include "Inputs.h"
#include "RunArguments.h"
#include "runtime/core/Artifact.h"
#include "runtime/core/Error.h"
#include "runtime/cuda/Gemm.h"
#include "runtime/format/Targets.h"
#include "te/Runner/DeviceLayout.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/ThreadPool.h"

#include <random>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::runner;
namespace format = ::te::format;
namespace runtime = ::te::runtime;
using runtime::Owned;
using runtime::throwIfFailed;

/// Calls `body`, and returns the failure that it throws or returns.
template <class Body>
static auto catchFailure(Body body) -> decltype(body()) {
  try {
    return body();
  } catch (const runtime::Error &error) {
    return fail("cannot tune: {0}", error.what());
  }
}

static double getMedian(std::vector<double> samples) {
  llvm::sort(samples);
  return samples[samples.size() / 2];
}

namespace {

/// A program on the card.
struct Loaded {
  Owned<te_artifact *> artifact;
  Owned<te_program *> program;
  /// One step.
  Owned<CUgraphExec> graph;
  /// Before the whole steps of a turn, before each command of its last step, and at its end.
  std::vector<Owned<CUevent>> events;
  /// For each interval between those events, its seconds in each turn.
  std::vector<std::vector<double>> samples;

  void load(StringRef bytes) {
    te_artifact *opened = nullptr;
    throwIfFailed(te_artifact_open_bytes(bytes.data(), bytes.size(), &opened));
    artifact = {opened, te_artifact_destroy};
    te_program *loaded = nullptr;
    throwIfFailed(te_program_load(opened, TE_LOAD_ALONE, &loaded));
    program = {loaded, te_program_destroy};
  }
};

/// All programs have one signature, and share its tensors and the arenas.
class CudaTimer : public tuner::StepTimer {
public:
  llvm::Error prepare(ModuleOp module, StringRef target) {
    if (!format::runsOn(target, driver.getComputeCapability()))
      return fail("cannot tune for {0} on this GPU, an {1}; give --target {2}", target,
                  driver.getDeviceName(),
                  format::chooseTarget(driver.getComputeCapability()).value_or("for it"));
    Program program{
        .module = module, .tensors = getProgramTensors(module), .shards = Shards(module)};
    RunOptions options{.fillMissing = true};
    llvm::Expected<Schedule> schedule = makeSchedule(program, options, {}, /*withBackward=*/true);
    if (!schedule)
      return schedule.takeError();
    llvm::Expected<Inputs> inputs = completeInputs(program, *schedule, options, {});
    if (!inputs)
      return inputs.takeError();
    auto getName = [](func::FuncOp entry) { return entry.getName().str(); };
    setup = llvm::map_to_vector(schedule->setup, getName);
    step = llvm::map_to_vector(schedule->step, getName);
    ProgramDims dims(module);
    for (Dim dim : dims.getDims())
      bounds.push_back(dim.bound);
    for (const ProgramTensor &tensor : program.tensors) {
      pointers.push_back(tensors.emplace_back(driver.allocate(tensor.storage.bytes)).get());
      auto value = inputs->tensors.find(tensor.name);
      if (value == inputs->tensors.end())
        continue;
      interpreter::Bytes stored = store(tensor, inputs->sizes, value->second);
      TE_CHECKED(driver, cuMemcpyHtoDAsync, runtime::toDevicePointer(pointers.back()),
                 stored.data(), stored.size(), stream.get());
      TE_CHECKED(driver, cuStreamSynchronize, stream.get());
    }
    return llvm::Error::success();
  }

  std::string getDeviceName() const override { return driver.getDeviceName(); }

  using Algorithms = std::vector<std::vector<std::string>>;
  llvm::Expected<Algorithms> listAlgorithms(const Compilation &compilation) override {
    return catchFailure([&]() -> llvm::Expected<Algorithms> {
      const auto artifact =
          runtime::Artifact::fromBytes(llvm::arrayRefFromStringRef(compilation.artifact));
      const runtime::Sizes sizes(artifact->getProgram());
      const runtime::Cublas cublas(driver);
      Algorithms algorithms(compilation.report.launches.size());
      for (const format::Entry *entry : *artifact->getProgram().entries())
        for (const format::Command *command : *entry->commands())
          if (const format::Gemm *gemm = command->action_as_Gemm())
            algorithms[findLaunch(compilation.report, *entry, *command)] =
                listAlgorithms(cublas, *entry, *gemm, sizes);
      return algorithms;
    });
  }

  llvm::Expected<std::vector<tuner::Timing>>
  time(ArrayRef<const Compilation *> programs,
       function_ref<void(size_t, size_t)> progress) override {
    return catchFailure([&]() -> llvm::Expected<std::vector<tuner::Timing>> {
      // Few programs can afford more turns, which the last word on a tuning needs.
      const size_t turns = std::max<size_t>(kLeastTurns, kTurnsOfAll / programs.size());
      progress(0, turns);
      std::vector<Loaded> loaded = loadAll(programs);
      for (auto [program, compilation] : llvm::zip_equal(loaded, programs)) {
        program.samples.resize(findStepLaunches(compilation->report).size() + 1);
        while (program.events.size() <= program.samples.size())
          program.events.push_back(driver.createEvent());
        runEntries(program, setup);
        runEntries(program, step);
        program.graph = driver.capture(stream.get(), [&] { runEntries(program, step); });
      }
      const int steps = countLeadingSteps(loaded.front());
      for (size_t turn : llvm::seq(turns)) {
        takeTurns(loaded, steps);
        progress(turn + 1, turns);
      }
      std::vector<tuner::Timing> timings;
      for (auto [program, compilation] : llvm::zip_equal(loaded, programs))
        timings.push_back(summarize(program, compilation->report, steps));
      return timings;
    });
  }

private:
  static constexpr size_t kLeastTurns = 5, kTurnsOfAll = 40;

  static size_t findLaunch(const Report &report, const format::Entry &entry,
                           const format::Command &command) {
    auto found = llvm::find_if(report.launches, [&](const LaunchReport &launch) {
      return launch.entry == entry.name()->str() && launch.label == command.label()->str();
    });
    return found - report.launches.begin();
  }

  static std::vector<std::string> listAlgorithms(const runtime::Cublas &cublas,
                                                 const format::Entry &entry,
                                                 const format::Gemm &gemm,
                                                 const runtime::Sizes &sizes) {
    if (sizes[gemm.m()] == 0 || sizes[gemm.n()] == 0 || sizes[gemm.k()] == 0)
      return {};
    for (const runtime::GemmSteps::Step &step : runtime::GemmSteps(gemm, sizes))
      if (const auto *call = std::get_if<runtime::GemmCall>(&step))
        return runtime::GemmPlan(cublas, entry, *call).listAlgorithms();
    return {};
  }

  /// In parallel, since cuDNN compiles its kernels as each is loaded.
  std::vector<Loaded> loadAll(ArrayRef<const Compilation *> programs) {
    std::vector<Loaded> loaded(programs.size());
    std::vector<std::exception_ptr> failures(programs.size());
    llvm::DefaultThreadPool threads;
    for (size_t index : llvm::seq(programs.size()))
      threads.async([&, index] {
        try {
          const runtime::ContextScope scope(driver);
          loaded[index].load(programs[index]->artifact);
        } catch (const runtime::Error &) {
          failures[index] = std::current_exception();
        }
      });
    threads.wait();
    for (auto [failure, program] : llvm::zip_equal(failures, programs)) {
      if (failure)
        std::rethrow_exception(failure);
      saved.reserve(driver, program->report.savedBytes);
      workspace.reserve(driver, program->report.workspaceBytes);
    }
    return loaded;
  }

  void runEntries(Loaded &program, ArrayRef<std::string> entries,
                  std::function<void()> beforeCommand = {}) {
    te_run_args arguments =
        getRunArguments(stream.get(), pointers, bounds, saved, workspace, /*record=*/true);
    arguments.user_data = &beforeCommand;
    if (beforeCommand)
      arguments.before_command = [](void *function, const char *) {
        (*static_cast<std::function<void()> *>(function))();
      };
    for (const std::string &name : entries) {
      size_t entry = 0;
      throwIfFailed(te_artifact_find_entry(program.artifact.get(), name.c_str(), &entry));
      throwIfFailed(te_program_run(program.program.get(), entry, &arguments));
    }
  }

  double getSecondsBetween(const Owned<CUevent> &start, const Owned<CUevent> &end) const {
    float milliseconds = 0;
    TE_CHECKED(driver, cuEventSynchronize, end.get());
    TE_CHECKED(driver, cuEventElapsedTime, &milliseconds, start.get(), end.get());
    return milliseconds / 1e3;
  }

  void launchSteps(const Loaded &program, int steps) {
    for (int count = 0; count < steps; ++count)
      TE_CHECKED(driver, cuGraphLaunch, program.graph.get(), stream.get());
  }

  /// Enough to keep the card busy while the host enqueues a step command by command.
  int countLeadingSteps(const Loaded &program) {
    constexpr double kSeconds = 4e-3;
    const Owned<CUevent> start = driver.createEvent(), end = driver.createEvent();
    launchSteps(program, 1);
    TE_CHECKED(driver, cuEventRecord, start.get(), stream.get());
    launchSteps(program, 1);
    TE_CHECKED(driver, cuEventRecord, end.get(), stream.get());
    return int(std::clamp(std::ceil(kSeconds / getSecondsBetween(start, end)), 1.0, 200.0));
  }

  /// The card gets no rest between programs, so that they all see the clock of a long run.
  /// That clock still swings, so the order changes each time.
  void takeTurns(MutableArrayRef<Loaded> programs, int steps) {
    auto order = llvm::to_vector(llvm::make_pointer_range(programs));
    llvm::shuffle(order.begin(), order.end(), random);
    launchSteps(*order.back(), steps);
    for (Loaded &program : llvm::make_pointee_range(order)) {
      size_t next = 0;
      // The runtime calls this, and no exception may pass through it. A failure shows later.
      auto mark = [&] { driver.cuEventRecord(program.events[next++].get(), stream.get()); };
      mark();
      launchSteps(program, steps);
      runEntries(program, step, mark);
      mark();
    }
    for (Loaded &program : programs)
      for (auto [index, samples] : llvm::enumerate(program.samples))
        samples.push_back(getSecondsBetween(program.events[index], program.events[index + 1]));
  }

  /// Their places in the report, in the order in which they run.
  std::vector<size_t> findStepLaunches(const Report &report) const {
    std::vector<size_t> places;
    for (const std::string &entry : step)
      for (auto [place, launch] : llvm::enumerate(report.launches))
        if (launch.entry == entry)
          places.push_back(place);
    return places;
  }

  tuner::Timing summarize(const Loaded &program, const Report &report, int steps) const {
    tuner::Timing timing{getMedian(program.samples.front()) / steps,
                         std::vector<double>(report.launches.size())};
    for (auto [place, samples] :
         llvm::zip_equal(findStepLaunches(report), llvm::drop_begin(program.samples)))
      timing.launches[place] = getMedian(samples);
    return timing;
  }

  struct Arena : Allocation {
    void reserve(const runtime::Driver &driver, size_t needed) {
      if (needed <= bytes)
        return;
      data.reset();
      data = driver.allocate(needed);
      bytes = needed;
    }
  };

  runtime::Driver driver;
  Owned<CUstream> stream = driver.createStream();
  /// The entries that run once, and those of a step.
  SmallVector<std::string> setup, step;
  std::vector<int64_t> bounds;
  std::vector<Owned<void *>> tensors;
  std::vector<void *> pointers;
  Arena saved, workspace;
  std::mt19937 random{std::random_device()()};
};

} // namespace

llvm::Expected<std::unique_ptr<tuner::StepTimer>> runner::createCudaTimer(ModuleOp module,
                                                                          StringRef target) {
  return catchFailure([&]() -> llvm::Expected<std::unique_ptr<tuner::StepTimer>> {
    auto timer = std::make_unique<CudaTimer>();
    if (llvm::Error error = timer->prepare(module, target))
      return error;
    return timer;
  });
}
