#include "ModelSteps.h"

#include "Defaults.h"
#include "Errors.h"
#include "dialects/te/Groups.h"
#include "te/Import/ModelNames.h"
#include "te/Runner/Safetensors.h"
#include "llvm/ADT/SmallVectorExtras.h"

#include <deque>
#include <numbers>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using namespace mlir::te::runner;

static float getScalar(const Tensor &tensor) { return tensor.toFloats().front(); }

static double sumScalars(ArrayRef<Tensor> tensors) {
  return llvm::sum_of(llvm::map_range(tensors, getScalar), 0.0);
}

int64_t ModelSteps::getBatchTokens() const {
  return getElementCount(getSpec(*model.tokens, inputs.sizes).shape);
}

int64_t ModelSteps::countBatches(int64_t steps) const {
  return start.batches + (steps - start.steps) * training.microbatches;
}

/// The run that saved the state may have had other batches. A file of --outputs does not say.
llvm::Expected<int64_t> ModelSteps::findFirstBatch() const {
  for (const std::string &path : llvm::reverse(options.inputs)) {
    llvm::Expected<SafetensorsFile> file = SafetensorsFile::open(path);
    if (!file)
      return file.takeError();
    StringRef text = file->getMetadata(kTokensReadKey);
    int64_t tokens = 0;
    // The count of batches must have room to grow.
    if (!text.empty() && (text.getAsInteger(10, tokens) || tokens < 0 || tokens > INT64_MAX / 2))
      return fail("{0} is damaged: its {1} is '{2}', which no run can have counted", path,
                  kTokensReadKey, text);
    if (tokens > 0)
      return llvm::divideCeilSigned(tokens, std::max<int64_t>(getBatchTokens(), 1));
  }
  return start.steps * training.microbatches;
}

llvm::Error ModelSteps::findRange() {
  if (std::optional<Progress> resumed = saved ? saved->getResumed() : std::nullopt) {
    start = *resumed;
  } else if (auto made = inputs.tensors.find(model::kUpdates); made != inputs.tensors.end()) {
    // A run from --inputs goes on where its optimizer has got to.
    start.steps = made->second.toIntegers().front();
    if (llvm::Error error = findFirstBatch().moveInto(start.batches))
      return error;
  }
  // The same command starts a run with checkpoints, and resumes it.
  int64_t before = saved ? 0 : start.steps;
  if (options.steps > INT32_MAX - before)
    return fail("a whole model's run can have at most {0} steps", INT32_MAX);
  lastStep = before + options.steps;
  if (lastStep <= start.steps)
    return fail("--inputs has made {0} steps already, and under --checkpoints --steps counts those "
                "too",
                start.steps);
  int64_t end = training.decaySteps.value_or(lastStep);
  if (training.decay != Decay::None && end <= training.warmupSteps)
    return fail("the decay ends at step {0}, which is not after --warmup-steps {1}; raise "
                "--decay-steps",
                end, training.warmupSteps);
  if (end < lastStep && training.minLearningRate == 0)
    note("after step " + Twine(end) + " the learning rate is 0, so the weights stay as they are");
  return llvm::Error::success();
}

llvm::Error ModelSteps::openValidation(const Program &program) {
  auto evaluation = ModuleOp(program.module).lookupSymbol<func::FuncOp>(model::kEvaluateEntry);
  // It casts the parameters itself, so it is of no use to a run that has only prepared weights.
  hasEvaluation =
      evaluation && llvm::all_of(evaluation.getArguments(), [&](BlockArgument each) {
        EntryValue value = getEntryValue(each);
        return value.role != Role::Parameter || inputs.tensors.contains(value.name.getValue());
      });
  for (const ProgramTensor *seed : inputs.advancingSeeds)
    if (!hasEvaluation && seed->name != model::kOptimizerSeed &&
        findUsage(program.module, *seed, inputs.sizes).kind == Usage::Seed)
      return fail("the validation loss would be taken with this model's dropout; compile it with "
                  "--evaluation");
  llvm::Expected<Batches> opened = Batches::open(training.validationData, model, inputs.sizes, 0,
                                                 training.validationBatches.value_or(INT64_MAX));
  if (!opened)
    return opened.takeError();
  if (training.validationBatches > opened->getCount())
    return fail("--validation-batches is {0}, but {1} has only {2}",
                training.validationBatches.value_or(0), training.validationData,
                opened->getCount());
  validation = std::move(*opened);
  return llvm::Error::success();
}

llvm::Error ModelSteps::prepare(const Program &program) {
  if (!schedule.calls(kForwardEntry) && !schedule.calls(model::kEvaluateEntry))
    return fail("--data has no effect unless --entries has forward or evaluate");
  if (training.microbatches > 1 && !llvm::is_contained(schedule.inputs, model.microbatch))
    return fail("--microbatches needs a program that was compiled with --accumulate");
  if (llvm::Error error = findRange())
    return error;
  if (!options.data.empty())
    if (llvm::Error error = Batches::open(options.data, model, inputs.sizes, start.batches,
                                          (lastStep - start.steps) * training.microbatches)
                                .moveInto(batches))
      return error;
  if (!training.validationData.empty())
    if (llvm::Error error = openValidation(program))
      return error;
  return TrainingLog::open(training.log).moveInto(log);
}

bool ModelSteps::updates() const {
  return model.gradientNorm && schedule.calls(model::kOptimizerEntry);
}

bool ModelSteps::isDue(int64_t step, int64_t interval) const {
  return step == lastStep || (interval > 0 && step % interval == 0);
}

float ModelSteps::getRate(int64_t step) const {
  double peak = getScalar(inputs.tensors.at(model.learningRate->name));
  int64_t warmup = training.warmupSteps;
  if (step <= warmup)
    return float(peak * double(step) / double(warmup));
  if (training.decay == Decay::None)
    return float(peak);
  // The first step after the warm-up has the whole rate, so that the last does not have none.
  double passed = std::min(1.0, double(step - 1 - warmup) /
                                    double(training.decaySteps.value_or(lastStep) - warmup));
  double left =
      training.decay == Decay::Linear ? 1 - passed : (1 + std::cos(std::numbers::pi * passed)) / 2;
  return float(std::lerp(training.minLearningRate, peak, left));
}

/// They read each microbatch's loss, and then the norm of the gradient.
std::vector<Command> ModelSteps::getCommands(int64_t step) const {
  std::vector<Command> commands;
  if (updates())
    commands.emplace_back(
        WriteCommand{model.learningRate, Tensor::fromFloats(DataType::F32, {}, getRate(step))});
  for (int64_t index : llvm::seq(training.microbatches)) {
    int64_t batch = countBatches(step - 1) + index;
    if (batches)
      batches->write(batch, commands);
    if (training.microbatches > 1)
      commands.emplace_back(
          WriteCommand{model.microbatch, Tensor::fromIntegers(DataType::I32, {}, {index})});
    for (const ProgramTensor *seed : inputs.advancingSeeds)
      commands.emplace_back(WriteCommand{seed, getAdvancedSeed(inputs, *seed, batch)});
    for (func::FuncOp entry : schedule.step) {
      StringRef name = entry.getName();
      bool ends = name == kUpdateScalesEntry || name == model::kOptimizerEntry;
      if (ends ? index + 1 == training.microbatches : index == 0 || name != kQuantizeWeightsEntry)
        commands.emplace_back(RunCommand{name, options.record});
    }
    commands.emplace_back(ReadCommand{model.loss});
  }
  if (updates())
    commands.emplace_back(ReadCommand{model.gradientNorm});
  return commands;
}

llvm::Error ModelSteps::reportStep(int64_t step, Submission &submission) {
  llvm::Expected<Completion> done = submission.wait();
  if (!done)
    return done.takeError();
  int64_t count = training.microbatches;
  StepRecord record{.step = step,
                    .loss = sumScalars(ArrayRef(done->values).take_front(count)) / double(count),
                    .tokens = count * getElementCount(getSpec(*model.tokens, inputs.sizes).shape),
                    .seconds = done->seconds};
  if (updates())
    record.update = {getScalar(done->values.back()), getRate(step)};
  return log.addStep(record, step == start.steps + 1 || isDue(step, training.printEvery));
}

llvm::Error ModelSteps::validate(int64_t step, Backend &backend) {
  if (!validation)
    return llvm::Error::success();
  // So many are queued at a time.
  constexpr int64_t kQueuedBatches = 64;
  int64_t count = training.validationBatches.value_or(validation->getCount());
  double sum = 0;
  std::vector<Command> commands;
  // The prepared weights are those from before the last update.
  if (!hasEvaluation && schedule.calls(kQuantizeWeightsEntry))
    commands.emplace_back(RunCommand{kQuantizeWeightsEntry, /*record=*/false});
  for (int64_t batch : llvm::seq(count)) {
    validation->write(batch, commands);
    commands.emplace_back(
        RunCommand{hasEvaluation ? model::kEvaluateEntry : kForwardEntry, /*record=*/false});
    commands.emplace_back(ReadCommand{model.loss});
    if ((batch + 1) % kQueuedBatches != 0 && batch + 1 < count)
      continue;
    llvm::Expected<Submission> submission = backend.submit(std::exchange(commands, {}));
    llvm::Expected<Completion> done = submission ? submission->wait() : submission.takeError();
    if (!done)
      return done.takeError();
    sum += sumScalars(done->values);
  }
  if (!backend.reports())
    return llvm::Error::success();
  return log.addValidation(step, sum / double(count), count * validation->getTokens());
}

llvm::Expected<TensorMap> ModelSteps::run(Backend &backend) {
  auto isWanted = [&](const ProgramTensor *tensor) {
    return !options.outputs.empty() || tensor->entryValue.role == Role::Statistic ||
           tensor->name == kErrorFlags;
  };
  TensorMap outputs;
  std::deque<Submission> queued;
  for (int64_t step : llvm::seq_inclusive(start.steps + 1, lastStep)) {
    llvm::Expected<Submission> submission = backend.submit(getCommands(step));
    if (!submission)
      return submission.takeError();
    bool validates = validation && isDue(step, training.validateEvery);
    bool saves = saved && isDue(step, training.checkpointEvery);
    // The device has this step to work on while the host waits for the one before.
    size_t ahead = submission->isDone || validates || saves || step == lastStep ? 0 : 1;
    // Several ranks have finished their step by now, and one reports it.
    if (backend.reports())
      queued.push_back(std::move(*submission));
    for (; queued.size() > ahead; queued.pop_front())
      if (llvm::Error error = reportStep(step + 1 - std::ssize(queued), queued.front()))
        return error;

    // A validation overwrites some of them.
    if (step == lastStep)
      if (llvm::Error error =
              readTensors(backend, llvm::filter_to_vector(schedule.outputs, isWanted), outputs))
        return error;
    if (validates)
      if (llvm::Error error = validate(step, backend))
        return error;
    if (saves)
      if (llvm::Error error =
              saved->save({step, countBatches(step)}, getBatchTokens(), schedule, backend))
        return error;
  }
  return outputs;
}
