#include "Benchmark.h"
#include "Check.h"
#include "Errors.h"
#include "ProgramFile.h"
#include "Training.h"
#include "te/Driver/Compiler.h"
#include "te/Runner/Safetensors.h"
#include "llvm/Support/Format.h"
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

} // namespace

/// Whether the program takes output gradients, and nothing is going to supply any.
static bool lacksOutputGradients(const Program &program, const RunOptions &options,
                                 const TensorMap &given) {
  if (options.fillMissing || options.learningRate || !options.entries.empty())
    return false;
  auto gradients = llvm::make_filter_range(program.tensors, [](const ProgramTensor &tensor) {
    return tensor.port.role == Role::OutputGradient;
  });
  return !gradients.empty() && llvm::none_of(gradients, [&](const ProgramTensor &tensor) {
    return given.contains(tensor.name);
  });
}

static llvm::Expected<Execution> execute(const Device &device, const Program &program,
                                         const Schedule &schedule, const Inputs &inputs,
                                         const RunOptions &options) {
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

  for (const ProgramTensor *tensor : schedule.outputs) {
    llvm::Expected<Tensor> value = backend.read(*tensor);
    if (!value)
      return value.takeError();
    execution.outputs.insert_or_assign(tensor->name, *value);
  }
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

/// What a run shows when nothing else was asked of it.
static void summarize(const TensorMap &outputs) {
  size_t width = 0;
  for (const auto &[name, tensor] : outputs)
    width = std::max(width, name.size());
  for (const auto &[name, tensor] : outputs) {
    double squares = 0;
    for (float value : tensor.toFloats())
      squares += double(value) * value;
    double rms = std::sqrt(squares / double(std::max<int64_t>(tensor.getElements(), 1)));
    llvm::outs() << llvm::left_justify(name, width)
                 << llvm::formatv("  {0,-22} rms {1:e3}\n",
                                  describe(tensor.getType(), tensor.getShape()), rms);
  }
}

static llvm::Error runProgram(const Program &program, const RunOptions &options) {
  llvm::Expected<TensorMap> given = readGivenTensors(program, options);
  if (!given)
    return given.takeError();
  bool withBackward = !lacksOutputGradients(program, options, *given);
  llvm::Expected<Schedule> schedule = makeSchedule(program, options, withBackward);
  if (!schedule)
    return schedule.takeError();
  llvm::Expected<Inputs> inputs = completeInputs(program, *schedule, options, std::move(*given));
  if (!inputs)
    return inputs.takeError();

  llvm::Expected<Execution> execution =
      execute(options.device, program, *schedule, *inputs, options);
  if (!execution)
    return execution.takeError();
  if (!options.outputs.empty())
    if (llvm::Error error = writeFile(options.outputs, serializeSafetensors(execution->outputs)))
      return error;
  if (!withBackward)
    note("--inputs has no output gradient, so backward was not run");
  if (options.check)
    if (llvm::Error error = check(program, *schedule, *inputs, options, execution->outputs))
      return error;
  if (options.benchmark)
    return benchmark(*execution->backend, *schedule, options.record);
  if (options.outputs.empty() && !options.check && !options.learningRate)
    summarize(execution->outputs);
  return llvm::Error::success();
}

static llvm::Error runCommandLine(int argc, char **argv, ArrayRef<Device> devices) {
  llvm::Expected<RunOptions> options = parseCommandLine(argc, argv, devices);
  if (!options)
    return options.takeError();
  std::unique_ptr<MLIRContext> context = createContext();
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
