#include "RunOptions.h"

#include "Errors.h"
#include "te/Driver/Compiler.h"
#include "te/Driver/Flags.h"
#include "te/Support/ModelFiles.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::runner;
namespace cl = llvm::cl;

namespace {

struct Flags {
  cl::OptionCategory run{"Run options"};
  cl::OptionCategory compilation{"Compile options, for a FILE that is not a .tem"};
  CompileFlags compile{compilation};
  TrainingFlags training;

  /// FILE, and the files after the first that follow a --weights.
  cl::list<std::string> words{cl::Positional, cl::desc("FILE"), cl::cat(run)};
  cl::opt<std::string> device{"device", cl::value_desc("name"), cl::cat(run)};
  cl::opt<bool> asIs{"as-is", cl::desc("Run the IR as written, without the training pipeline"),
                     cl::cat(run)};

  cl::list<std::string> inputs{"inputs", cl::value_desc("file"),
                               cl::desc("Safetensors file of inputs; a later one wins"),
                               cl::cat(run)};
  cl::list<std::string> weights{
      "weights", cl::value_desc("file..."),
      cl::desc("Checkpoint of the parameters: a folder, an index, or safetensors files"),
      cl::cat(run)};
  cl::opt<std::string> data{"data", cl::value_desc("file"),
                            cl::desc("Tokens, of which each step of a whole model takes a batch"),
                            cl::cat(run)};
  cl::opt<bool> fillMissing{"fill-missing", cl::desc("Draw at random what --inputs lacks"),
                            cl::cat(run)};
  cl::list<std::string> sizes{"size", cl::value_desc("name=N,..."), cl::CommaSeparated,
                              cl::desc("Live sizes (default: from --inputs, or the bounds)"),
                              cl::cat(run)};
  cl::opt<uint64_t> seed{"seed", cl::value_desc("N"),
                         cl::desc("Seed of random inputs, dropout and rounding (default 0)"),
                         cl::cat(run)};

  cl::opt<int64_t> steps{"steps", cl::value_desc("N"), cl::init(1),
                         cl::desc("Steps to run, or under --checkpoints to reach (default 1)"),
                         cl::cat(run)};
  cl::list<std::string> entries{
      "entries", cl::value_desc("name,..."), cl::CommaSeparated,
      cl::desc("Entry points of a step (default: forward,backward,update_scales)"), cl::cat(run)};
  cl::opt<bool> noRecord{"no-record", cl::desc("Record no amaxes, as in evaluation"), cl::cat(run)};
  cl::opt<float> learningRate{"learning-rate", cl::value_desc("rate"),
                              cl::desc("Train, printing the loss: a whole model by its optimizer, "
                                       "and anything else by SGD towards a random target"),
                              cl::cat(run)};

  cl::opt<std::string> outputs{"outputs", cl::value_desc("file"),
                               cl::desc("Safetensors file for results, gradients and state"),
                               cl::cat(run)};
  // For the tests of layouts, and no part of the interface.
  cl::opt<bool> rawOutputs{"raw-outputs", cl::Hidden,
                           cl::desc("Write quantized --outputs as the bytes of device memory"),
                           cl::cat(run)};
  cl::opt<bool> check{"check", cl::desc("Compare every result with the interpreter's"),
                      cl::cat(run)};
  cl::opt<double> tolerance{"tolerance", cl::value_desc("error"),
                            cl::desc("Largest relative error that --check accepts"), cl::cat(run)};
  cl::opt<bool> benchmark{"benchmark", cl::desc("Time each entry point and the whole step"),
                          cl::cat(run)};
  cl::opt<bool> compareRecipes{
      "compare-recipes", cl::desc("Print each result's error against bf16 under every recipe"),
      cl::cat(run)};

  cl::opt<std::string> rendezvous{
      "rendezvous", cl::value_desc("folder"),
      cl::desc("Where ranks leave each other messages; needed on several machines"), cl::cat(run)};
  cl::opt<double> timeout{"timeout", cl::value_desc("seconds"), cl::init(PeerOptions().timeout),
                          cl::desc("How long a rank waits for the others (default 300)"),
                          cl::cat(run)};
  cl::opt<bool> alone{"alone",
                      cl::desc("For --benchmark: run one rank, with copies in place of transfers"),
                      cl::cat(run)};
};

} // namespace

static llvm::Error checkValues(const Flags &flags) {
  if (flags.steps < 1)
    return fail("--steps must be at least 1, not {0}", flags.steps.getValue());
  if (flags.data.getNumOccurrences() && flags.data.empty())
    return fail("--data needs a file");
  if (!flags.data.empty() && flags.check)
    return fail("--data cannot be combined with --check");
  if (flags.rawOutputs && flags.outputs.empty())
    return fail("--raw-outputs has no effect without --outputs");
  for (const cl::Option *other :
       std::initializer_list<const cl::Option *>{&flags.asIs, &flags.learningRate, &flags.outputs,
                                                 &flags.check, &flags.benchmark, &flags.data})
    if (flags.compareRecipes && other->getNumOccurrences())
      return fail("--compare-recipes cannot be combined with --{0}", other->ArgStr);
  if (flags.tolerance.getNumOccurrences() && !flags.check)
    return fail("--tolerance has no effect without --check");
  if (!std::isfinite(flags.tolerance.getValue()) || flags.tolerance < 0)
    return fail("--tolerance must be finite and not negative");
  if (!flags.learningRate.getNumOccurrences())
    return llvm::Error::success();
  if (!std::isfinite(flags.learningRate.getValue()) || flags.learningRate <= 0)
    return fail("--learning-rate must be finite and positive");
  if (flags.check || !flags.entries.empty())
    return fail("--learning-rate cannot be combined with --{0}", flags.check ? "check" : "entries");
  return llvm::Error::success();
}

/// A word that follows a file of weights is one too, as a shell's pattern gives them. If all words
/// do, the last is FILE.
static llvm::Error splitWords(const Flags &flags, std::string &file,
                              std::vector<std::string> &weights) {
  std::map<unsigned, std::string> byPosition;
  for (auto [index, path] : llvm::enumerate(flags.weights))
    byPosition[flags.weights.getPosition(index)] = path;
  SmallVector<StringRef> others;
  for (auto [index, word] : llvm::enumerate(flags.words)) {
    unsigned position = flags.words.getPosition(index);
    bool mustBeFile = others.empty() && index + 1 == flags.words.size();
    if (byPosition.contains(position - 1) && !mustBeFile)
      byPosition[position] = word;
    else
      others.push_back(word);
  }
  if (others.size() > 1)
    return fail("there can be only one FILE, but both '{0}' and '{1}' were given", others[0],
                others[1]);
  if (others.empty() || others.front().empty())
    return fail("no FILE was given; see --help");
  file = others.front();
  llvm::append_range(weights, llvm::make_second_range(byPosition));
  return llvm::Error::success();
}

static llvm::Error readFileFlags(const Flags &flags, RunOptions &options) {
  std::vector<std::string> checkpoints;
  if (llvm::Error error = splitWords(flags, options.file, checkpoints))
    return error;
  std::string program = findProgramFile(options.file);
  options.weightsAreImplied =
      checkpoints.empty() && program != options.file && llvm::sys::fs::exists(program);
  if (options.weightsAreImplied)
    checkpoints.push_back(options.file);
  WeightFiles files;
  for (const std::string &path : checkpoints)
    if (llvm::Error error = findWeightFiles(path, files))
      return error;
  options.weights = files.shards;
  const TrainingOptions &training = options.training;
  SmallVector<StringRef> sources = {program, options.data, training.validationData};
  llvm::append_range(sources, llvm::concat<std::string>(files.shards, files.indexes));
  if (!training.log.empty()) {
    // It may lie in the folder of --checkpoints, which need not exist yet.
    if (llvm::sys::fs::exists(training.log) || training.log == "-")
      if (llvm::Error error = checkOutputFile(training.log, sources))
        return error;
    sources.push_back(training.log);
  }
  // It may be among --inputs: that is how a run resumes.
  return flags.outputs.getNumOccurrences() ? checkOutputFile(flags.outputs, sources)
                                           : llvm::Error::success();
}

static llvm::Error readPeerFlags(const Flags &flags, RunOptions &options) {
  using Options = std::initializer_list<const cl::Option *>;
  if (!std::isfinite(flags.timeout.getValue()) || flags.timeout <= 0)
    return fail("--timeout must be finite and positive");
  if (flags.alone && !flags.benchmark)
    return fail("--alone computes nothing meaningful, and is only for --benchmark");
  for (const cl::Option *other : Options{&flags.check, &flags.outputs, &flags.learningRate,
                                         &flags.rendezvous, &flags.timeout})
    if (flags.alone && other->getNumOccurrences())
      return fail("--alone cannot be combined with --{0}", other->ArgStr);
  for (const cl::Option *flag : Options{&flags.rendezvous, &flags.timeout, &flags.alone})
    if (flag->getNumOccurrences())
      options.peerFlag = flag->ArgStr.str();
  options.peers = {flags.rendezvous, flags.timeout, flags.alone};
  return llvm::Error::success();
}

static llvm::Error readCompileFlags(CompileFlags &flags, RunOptions &options) {
  if (llvm::Error error = flags.getOptions().moveInto(options.compile))
    return error;
  for (OptionGroup group : {OptionGroup::Training, OptionGroup::CodeGeneration})
    if (std::optional<StringRef> name = flags.findGiven(group))
      options.compileFlags[group] = name->str();
  options.modelFlags = flags.getGiven(OptionGroup::Config);
  options.modelFlags.merge(flags.getGiven(OptionGroup::Training));
  // With --weights, --layer has an effect on any FILE.
  for (const auto &[name, value] : flags.getGiven(OptionGroup::Config))
    if (name != "layer" || options.weights.empty())
      options.compileFlags.try_emplace(OptionGroup::Config, name);
  return llvm::Error::success();
}

llvm::Expected<RunOptions> runner::parseCommandLine(int argc, char **argv,
                                                    ArrayRef<Device> devices) {
  Flags flags;
  std::string names = llvm::join(llvm::map_range(devices, std::mem_fn(&Device::name)), " or ");
  std::string deviceHelp = names + " (default " + devices.front().name.str() + ")";
  flags.device.setDescription(deviceHelp);
  flags.device.setInitialValue(devices.front().name.str());
  cl::SetVersionPrinter(printVersion);
  cl::HideUnrelatedOptions({&flags.run, &flags.training.category, &flags.compilation});
  cl::ParseCommandLineOptions(argc, argv,
                              "Runs a .tem artifact, MLIR, a config.json or a model's folder\n");
  if (llvm::Error error = checkValues(flags))
    return error;

  const auto *device =
      llvm::find_if(devices, [&](const Device &each) { return each.name == flags.device; });
  if (device == devices.end())
    return fail("unknown device '{0}'; use {1}", flags.device.getValue(), names);

  RunOptions options{.device = *device,
                     .asIs = flags.asIs,
                     .inputs = flags.inputs,
                     .data = flags.data,
                     .fillMissing = flags.fillMissing || flags.inputs.empty(),
                     .seed = flags.seed,
                     .steps = flags.steps,
                     .entries = flags.entries,
                     .record = !flags.noRecord,
                     .outputs = flags.outputs,
                     .rawOutputs = flags.rawOutputs,
                     .check = flags.check,
                     .benchmark = flags.benchmark,
                     .compareRecipes = flags.compareRecipes};
  if (flags.learningRate.getNumOccurrences())
    options.learningRate = flags.learningRate;
  if (flags.tolerance.getNumOccurrences())
    options.tolerance = flags.tolerance;
  for (StringRef text : flags.sizes) {
    auto [name, digits] = text.split('=');
    int64_t size = 0;
    if (digits.getAsInteger(10, size))
      return fail("--size takes NAME=N, such as seq=100, not '{0}'", text);
    options.sizes.emplace_back(name, size);
  }
  if (llvm::Error error =
          flags.training.getOptions(flags.data, flags.learningRate).moveInto(options.training))
    return error;
  // A finished run that is started again makes no step, and so would have neither.
  if (!options.training.checkpoints.empty() && (options.benchmark || !options.outputs.empty()))
    return fail("--checkpoints cannot be combined with --{0}",
                options.benchmark ? "benchmark" : "outputs");
  if (llvm::Error error = readFileFlags(flags, options))
    return error;
  if (llvm::Error error = readPeerFlags(flags, options))
    return error;
  if (llvm::Error error = readCompileFlags(flags.compile, options))
    return error;
  return options;
}
