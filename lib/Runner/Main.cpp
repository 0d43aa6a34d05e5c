#include "Benchmark.h"
#include "Check.h"
#include "Errors.h"
#include "ModelSteps.h"
#include "ProgramFile.h"
#include "Tables.h"
#include "Training.h"
#include "te/Driver/Compiler.h"
#include "te/Runner/DeviceLayout.h"
#include "te/Runner/Safetensors.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/Path.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using namespace mlir::te::runner;

namespace {

/// A device that has run the schedule, with what it gave.
struct Execution {
  std::unique_ptr<Backend> backend;
  TensorMap outputs;
};

struct Run {
  bool withBackward = true;
  Schedule schedule;
  Inputs inputs;
  Execution execution;
};

} // namespace

/// Whether the program takes output gradients, and nothing is going to supply any.
static bool lacksOutputGradients(const Program &program, const RunOptions &options,
                                 const TensorMap &given) {
  if (options.fillMissing || options.learningRate || !options.entries.empty() ||
      WholeModel::find(program))
    return false;
  auto gradients = llvm::make_filter_range(program.tensors, [](const ProgramTensor &tensor) {
    return tensor.entryValue.role == Role::OutputGradient;
  });
  return !gradients.empty() && llvm::none_of(gradients, [&](const ProgramTensor &tensor) {
    return given.contains(tensor.name);
  });
}

static bool printsLosses(const RunOptions &options) {
  return options.learningRate || !options.data.empty();
}

static llvm::Expected<Execution> execute(const Device &device, const Program &program,
                                         const Schedule &schedule, const Inputs &inputs,
                                         const RunOptions &options, SavedRun *saved = nullptr) {
  std::optional<ModelSteps> modelSteps;
  if (std::optional<WholeModel> model = WholeModel::find(program); model && printsLosses(options))
    if (llvm::Error error =
            modelSteps.emplace(*model, schedule, inputs, options, saved).prepare(program))
      return error;

  Execution execution;
  if (llvm::Error error = device.open(program, inputs.sizes).moveInto(execution.backend))
    return error;
  Backend &backend = *execution.backend;
  for (const ProgramTensor *tensor : schedule.inputs)
    if (auto found = inputs.tensors.find(tensor->name); found != inputs.tensors.end())
      if (llvm::Error error = backend.write(*tensor, found->second))
        return error;

  if (llvm::Error error = runEntries(backend, schedule.setup, options.record))
    return error;
  if (modelSteps) {
    if (llvm::Error error = modelSteps->run(backend).moveInto(execution.outputs))
      return error;
    return execution;
  }
  if (options.learningRate) {
    if (llvm::Error error =
            train(program, schedule, inputs, options, backend).moveInto(execution.outputs))
      return error;
  } else {
    for (int64_t step = 0; step < options.steps; ++step) {
      if (llvm::Error error = advanceSeeds(inputs, step, backend))
        return error;
      if (llvm::Error error = runEntries(backend, schedule.step, options.record))
        return error;
    }
  }

  if (llvm::Error error = readTensors(backend, schedule.outputs, execution.outputs))
    return error;
  return execution;
}

static llvm::Error check(const Program &program, const Schedule &schedule, const Inputs &inputs,
                         const RunOptions &options, const TensorMap &outputs) {
  if (options.device.name == getCpuDevice().name)
    note("--device cpu is the interpreter, so --check shows only that it repeats its results");
  llvm::Expected<Execution> reference = execute(getCpuDevice(), program, schedule, inputs, options);
  if (!reference)
    return reference.takeError();
  return compareOutputs(schedule, options, outputs, reference->outputs);
}

/// The bytes that a quantized tensor has in the memory of the device. The interpreter has no such
/// memory, so they are made for it.
static llvm::Expected<Tensor> readRaw(const ProgramTensor &tensor, const Run &run,
                                      const RunOptions &options) {
  int64_t bytes = getStoredBytes(tensor, run.inputs.sizes);
  if (options.device.name == getCpuDevice().name || bytes == 0)
    return Tensor(DataType::U8, {bytes},
                  store(tensor, run.inputs.sizes, run.execution.outputs.at(tensor.name)));
  ProgramTensor raw = tensor;
  raw.entryValue.type =
      getTensorType(Dim{bytes}, IntegerType::get(tensor.entryValue.type.getContext(), 8));
  raw.part = 0;
  raw.storage = getStorage(raw.entryValue.type).front();
  return run.execution.backend->read(raw);
}

static llvm::Error writeOutputs(const Run &run, const RunOptions &options) {
  TensorMap outputs = run.execution.outputs;
  for (const ProgramTensor *tensor : run.schedule.outputs)
    if (options.rawOutputs && isa<QuantizedType>(tensor->entryValue.type))
      if (llvm::Error error = readRaw(*tensor, run, options).moveInto(outputs.at(tensor->name)))
        return error;
  return writeFile(options.outputs, serializeSafetensors(outputs));
}

static llvm::Error checkModelFlags(const Program &program, const RunOptions &options) {
  if (std::optional<WholeModel> model = WholeModel::find(program))
    return model->checkFlags(options);
  if (!options.data.empty())
    return fail("--data needs a program that was imported with --whole-model");
  return llvm::Error::success();
}

/// The host holds all tensors first, and for a model that is far too large it would be killed.
static llvm::Error checkRoomForModel(const Program &program, const Device &device) {
  if (!device.checkRoom || !WholeModel::find(program))
    return llvm::Error::success();
  int64_t bytes = 0;
  for (const ProgramTensor &tensor : program.tensors)
    if (llvm::all_of(tensor.storage.shape, std::mem_fn(&Dim::isFixed)))
      bytes += tensor.storage.bytes;
  return device.checkRoom(bytes);
}

static llvm::Expected<Run> runOnce(const Program &program, const RunOptions &options,
                                   SavedRun *saved = nullptr) {
  if (llvm::Error error = checkRoomForModel(program, options.device))
    return error;
  llvm::Expected<TensorMap> given = saved ? saved->readGiven() : readGivenTensors(program, options);
  if (!given)
    return given.takeError();
  Run run;
  run.withBackward = !lacksOutputGradients(program, options, *given);
  if (llvm::Error error =
          makeSchedule(program, options, *given, run.withBackward).moveInto(run.schedule))
    return error;
  if (llvm::Error error =
          completeInputs(program, run.schedule, options, std::move(*given)).moveInto(run.inputs))
    return error;
  if (llvm::Error error = execute(options.device, program, run.schedule, run.inputs, options, saved)
                              .moveInto(run.execution))
    return error;
  return run;
}

/// The interpreter stops at a bad value. Kernels go on, and leave word of it.
static llvm::Error checkErrorFlags(const TensorMap &outputs) {
  auto found = outputs.find(kErrorFlags);
  if (found == outputs.end() || found->second.getType() != DataType::I32 ||
      found->second.getElements() != 1)
    return llvm::Error::success();
  int64_t flags = found->second.toIntegers().front();
  if (flags == 0)
    return llvm::Error::success();
  return fail("{0} is {1}: {2}; --device cpu says which", kErrorFlags, flags,
              flags & kBadGroups ? "a group has a negative size, or does not lie in its rows"
                                 : "an expert or a row is out of range, or a row is named twice");
}

static llvm::Error report(const Program &program, const Run &run, const RunOptions &options) {
  const TensorMap &outputs = run.execution.outputs;
  if (!options.outputs.empty())
    if (llvm::Error error = writeOutputs(run, options))
      return error;
  if (llvm::Error error = checkErrorFlags(outputs))
    return error;
  if (!run.withBackward)
    note("--inputs has no output gradient, so backward was not run, nor anything that takes its "
         "results");
  if (options.outputs.empty() && !options.check && !printsLosses(options) && !options.benchmark)
    printSummary(run.schedule, outputs);
  printStatistics(run.schedule, outputs);
  return options.check ? check(program, run.schedule, run.inputs, options, outputs)
                       : llvm::Error::success();
}

static llvm::Error runProgram(const Program &program, const RunOptions &options) {
  if (llvm::Error error = checkModelFlags(program, options))
    return error;
  std::optional<SavedRun> saved;
  if (!options.training.checkpoints.empty())
    if (llvm::Error error = SavedRun::open(program, options).moveInto(saved))
      return error;
  if (saved && saved->getResumed().value_or(Progress()).steps == options.steps) {
    note(options.training.checkpoints + " has step " + Twine(options.steps) +
         " already; raise --steps to train on");
    return llvm::Error::success();
  }
  llvm::Expected<Run> run = runOnce(program, options, saved ? &*saved : nullptr);
  if (!run)
    return run.takeError();
  if (run->execution.backend->reports() && !options.peers.alone)
    if (llvm::Error error = report(program, *run, options))
      return error;
  if (options.benchmark)
    return benchmark(*run->execution.backend, run->schedule, options.record);
  return llvm::Error::success();
}

/// Every run has the same inputs, since a random one depends only on its name and the seed.
static llvm::Error compareRecipes(MLIRContext &context, RunOptions options) {
  if (options.compile.recipe || options.compile.statistics)
    return fail("--compare-recipes cannot be combined with --{0}",
                options.compile.recipe ? "recipe" : "stats");
  if (options.file == "-")
    return fail("--compare-recipes reads FILE once for each recipe, so it cannot be '-'");
  SmallVector<std::pair<RecipeKind, TensorMap>> runs;
  bool quantizeHead = options.compile.quantizeHead;
  for (unsigned kind = 0; kind <= getMaxEnumValForRecipeKind(); ++kind) {
    options.compile.recipe = RecipeKind(kind);
    options.compile.quantizeHead = quantizeHead && RecipeKind(kind) != RecipeKind::Bf16;
    llvm::Expected<ProgramFile> file = openProgram(context, options);
    if (!file)
      return file.takeError();
    llvm::Expected<Run> run = runOnce(file->program, options);
    if (!run)
      return run.takeError();
    TensorMap &results = runs.emplace_back(RecipeKind(kind), TensorMap()).second;
    for (const ProgramTensor *tensor : run->schedule.outputs)
      if (tensor->entryValue.role == Role::Output || tensor->entryValue.role == Role::Gradient)
        results.insert(run->execution.outputs.extract(tensor->name));
  }
  if (options.steps == 1)
    note("in its first step delayed scaling has the scale 1; --steps 2 lets it settle");
  printComparison(runs);
  return llvm::Error::success();
}

static llvm::Error runCommandLine(int argc, char **argv, ArrayRef<Device> devices) {
  llvm::Expected<RunOptions> options = parseCommandLine(argc, argv, devices);
  if (!options)
    return options.takeError();
  std::unique_ptr<MLIRContext> context = createContext();
  if (options->compareRecipes)
    return compareRecipes(*context, *options);
  llvm::Expected<ProgramFile> file = openProgram(*context, *options);
  if (!file)
    return file.takeError();
  return runProgram(file->program, *options);
}

int runner::runMain(int argc, char **argv, ArrayRef<Device> devices) {
  llvm::InitLLVM llvm(argc, argv);
  std::set_new_handler([] {
    llvm::errs() << "error: the host has too little memory for these sizes\n";
    std::_Exit(EXIT_FAILURE);
  });
  llvm::Error error = runCommandLine(argc, argv, devices);
  if (!error)
    return EXIT_SUCCESS;
  llvm::outs().flush();
  llvm::errs() << llvm::sys::path::filename(argv[0])
               << ": error: " << llvm::toString(std::move(error)) << '\n';
  return EXIT_FAILURE;
}
