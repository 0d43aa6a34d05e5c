#include "SavedRun.h"

#include "Checkpoint.h"
#include "Errors.h"
#include "Inputs.h"
#include "te/Import/ModelNames.h"
#include "te/Runner/Safetensors.h"
#include "te/Support/ModelFiles.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using namespace mlir::te::runner;
namespace json = llvm::json;

constexpr StringLiteral kWeightsFile = "model.safetensors";
constexpr StringLiteral kStateFile = "training_state.safetensors";
constexpr StringLiteral kRunFile = "training_run.json";
/// Of kRunFile.
constexpr int64_t kVersion = 1;

/// What transformers looks for beside a config, to tokenize and to generate.
constexpr StringLiteral kCompanions[] = {
    "added_tokens.json", "chat_template.jinja",     "generation_config.json",
    "merges.txt",        "special_tokens_map.json", "tokenizer.json",
    "tokenizer.model",   "tokenizer_config.json",   "vocab.json"};

static std::string join(StringRef folder, StringRef name) {
  SmallString<128> path = folder;
  llvm::sys::path::append(path, name);
  return path.str().str();
}

llvm::Expected<SavedRun> SavedRun::open(const Program &program, const RunOptions &options) {
  if (program.config.empty())
    return fail("--checkpoints saves the model's config, so FILE must be that or its folder");
  if (program.shards.getRanks() > 1 && options.device.name != getCpuDevice().name)
    return fail("--checkpoints cannot be shared by the processes of several ranks; save with "
                "--outputs, and resume with --inputs");
  llvm::Expected<RunSettings> settings = getRunSettings(program, options);
  if (!settings)
    return settings.takeError();
  llvm::Expected<StepFolders> folders = StepFolders::open(options.training.checkpoints);
  if (!folders)
    return folders.takeError();
  SavedRun run(program, options, std::move(*settings), std::move(*folders));
  if (std::optional<int64_t> last = run.folders.getLast())
    if (llvm::Error error = run.check(*last).moveInto(run.resumed))
      return error;
  return run;
}

llvm::Expected<Progress> SavedRun::check(int64_t step) const {
  std::string folder = folders.getPath(step);
  auto refuse = [&](const Twine &reason) {
    return fail("cannot resume from {0}: {1}; move that folder away to resume from the one before",
                folder, reason.str());
  };
  auto file = readFile(join(folder, kRunFile));
  if (!file)
    return refuse(llvm::toString(file.takeError()));
  llvm::Expected<json::Value> record = parseJson((*file)->getBuffer());
  if (!record)
    return refuse(kRunFile + " " + llvm::toString(record.takeError()));

  int64_t version = 0;
  Progress progress;
  RunSettings saved;
  std::map<std::string, std::string> files;
  json::Path::Root root;
  json::ObjectMapper fields(*record, root);
  if (!fields || !fields.map("version", version) || version != kVersion ||
      !fields.map("steps", progress.steps) || !fields.map("batches", progress.batches) ||
      !fields.map("settings", saved) || !fields.map("files", files))
    return refuse(kRunFile + " is not as this release of te-run writes it");
  if (std::optional<std::string> difference = findDifference(saved, settings))
    return fail("cannot resume from {0}: it was trained with {1}; repeat its settings, or start a "
                "new run with another --checkpoints",
                folder, *difference);
  if (progress.steps != step || progress.batches != step * options->training.microbatches)
    return refuse(kRunFile + " is that of another step");
  if (step > options->steps)
    return fail("{0} is already past --steps {1}, which under --checkpoints counts from the start "
                "of the run",
                folder, options->steps);
  for (StringRef name : {kWeightsFile, kStateFile}) {
    llvm::Expected<std::string> fingerprint = getFingerprint(join(folder, name));
    if (!fingerprint)
      return refuse(llvm::toString(fingerprint.takeError()));
    if (*fingerprint != files[name.str()])
      return refuse(name + " has changed since it was saved");
  }
  return progress;
}

llvm::Expected<TensorMap> SavedRun::readGiven() const {
  if (!resumed)
    return readGivenTensors(*program, *options);
  std::string folder = folders.getPath(resumed->steps);
  note("resuming from " + folder);
  RunOptions sources = *options;
  sources.inputs = {join(folder, kStateFile)};
  sources.weights = {join(folder, kWeightsFile)};
  llvm::Expected<TensorMap> tensors = readGivenTensors(*program, sources);
  if (!tensors)
    return tensors;
  // --inputs may also give what no step changes, such as a seed.
  sources.inputs = options->inputs;
  sources.weights.clear();
  llvm::Expected<TensorMap> others = readGivenTensors(*program, sources);
  if (!others)
    return others;
  tensors->merge(*others);
  return tensors;
}

llvm::Error SavedRun::copyModelFiles(StringRef folder) const {
  if (llvm::Error error = writeDurably(join(folder, "config.json"), [&](raw_ostream &os) {
        os << dropByteOrderMark(program->config);
      }))
    return error;
  if (findProgramFile(options->file) == options->file)
    return llvm::Error::success();
  for (StringRef name : kCompanions) {
    std::string source = join(options->file, name);
    if (!llvm::sys::fs::is_regular_file(source))
      continue;
    auto file = llvm::MemoryBuffer::getFile(source);
    if (!file)
      return fail("cannot read {0}: {1}", source, file.getError().message());
    if (llvm::Error error =
            writeDurably(join(folder, name), [&](raw_ostream &os) { os << (*file)->getBuffer(); }))
      return error;
  }
  return llvm::Error::success();
}

/// The file of a checkpoint that holds an input of a step, if any does.
static StringRef findFile(const ProgramTensor &tensor) {
  if (tensor.entryValue.role == Role::Parameter)
    return tensor.name.starts_with(model::kMasterPrefix) ? kStateFile : kWeightsFile;
  return tensor.entryValue.role == Role::State ? kStateFile : "";
}

/// Returns the fingerprint of the file.
static llvm::Expected<std::string> saveTensors(StringRef folder, StringRef file, int64_t tokensRead,
                                               const Schedule &schedule, Backend &backend) {
  TensorMap tensors;
  for (const ProgramTensor *tensor : schedule.inputs) {
    if (findFile(*tensor) != file)
      continue;
    llvm::Expected<Tensor> value = backend.read(*tensor);
    if (!value)
      return value.takeError();
    if (file == kWeightsFile)
      addAsInCheckpoints(tensor->name, *value, tensors);
    else
      tensors.emplace(tensor->name, *value);
  }
  std::string path = join(folder, file);
  // transformers 4 refuses a file without a format.
  json::Object metadata{{"format", "pt"}};
  if (file == kStateFile)
    metadata[kTokensReadKey] = std::to_string(tokensRead);
  if (llvm::Error error =
          writeDurably(path, [&](raw_ostream &os) { writeSafetensors(os, tensors, metadata); }))
    return error;
  return getFingerprint(path);
}

llvm::Error SavedRun::save(Progress progress, int64_t batchTokens, const Schedule &schedule,
                           Backend &backend) {
  auto fill = [&](StringRef folder) -> llvm::Error {
    json::Object files, flags;
    for (StringRef name : {kWeightsFile, kStateFile}) {
      llvm::Expected<std::string> fingerprint =
          saveTensors(folder, name, progress.batches * batchTokens, schedule, backend);
      if (!fingerprint)
        return fingerprint.takeError();
      files[name] = *fingerprint;
    }
    if (llvm::Error error = copyModelFiles(folder))
      return error;
    for (const auto &[name, value] : settings)
      flags[name] = toJsonString(value);
    json::Value record = json::Object{{"version", kVersion},
                                      {"steps", progress.steps},
                                      {"batches", progress.batches},
                                      {"settings", std::move(flags)},
                                      {"files", std::move(files)}};
    return writeDurably(join(folder, kRunFile),
                        [&](raw_ostream &os) { os << llvm::formatv("{0:2}\n", record); });
  };
  if (llvm::Error error = folders.add(progress.steps, fill))
    return error;
  llvm::outs() << "saved " << folders.getPath(progress.steps) << '\n';
  llvm::outs().flush();
  std::optional<int64_t> kept = options->training.keptCheckpoints;
  return kept ? folders.keepLast(*kept) : llvm::Error::success();
}
