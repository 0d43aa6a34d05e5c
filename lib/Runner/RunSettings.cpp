#include "RunSettings.h"

#include "Errors.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/xxhash.h"

#include <charconv>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::runner;

constexpr StringLiteral kConfig = "config";

static std::string describeBytes(StringRef bytes) {
  return llvm::formatv("{0} bytes with the hash {1:x-16}", bytes.size(), llvm::xxh3_64bits(bytes));
}

llvm::Expected<std::string> runner::getFingerprint(StringRef path) {
  if (llvm::sys::fs::exists(path) && !llvm::sys::fs::is_regular_file(path))
    return fail("{0} must be a regular file under --checkpoints, which reads it twice", path);
  auto file = llvm::MemoryBuffer::getFile(path, /*IsText=*/false, /*RequiresNullTerminator=*/false);
  if (!file)
    return fail("cannot read {0}: {1}", path, file.getError().message());
  return describeBytes((*file)->getBuffer());
}

/// With the fewest digits that tell it from every other number.
template <class Number>
static std::string spell(Number number) {
  std::array<char, 32> text;
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), number).ptr};
}

llvm::Expected<RunSettings> runner::getRunSettings(const Program &program,
                                                   const RunOptions &options) {
  const TrainingOptions &training = options.training;
  RunSettings settings = options.modelFlags;
  // These change what is kept or reported, and no result.
  settings.erase("save");
  settings.erase("stats");
  settings.erase("evaluation");
  settings[kConfig.str()] = describeBytes(program.config);
  settings["seed"] = spell(options.seed);
  settings["microbatches"] = spell(training.microbatches);
  settings["learning-rate"] = spell(options.learningRate.value_or(0));
  settings["warmup-steps"] = spell(training.warmupSteps);
  if (training.decay != Decay::None) {
    settings["decay"] = training.decay == Decay::Linear ? "linear" : "cosine";
    settings["decay-steps"] = spell(training.decaySteps.value_or(options.steps));
    settings["min-learning-rate"] = spell(training.minLearningRate);
  }
  if (!options.record)
    settings["no-record"] = "";
  auto extend = [&](const std::string &name, const std::string &value) {
    std::string &list = settings[name];
    list += (list.empty() ? "" : ",") + value;
  };
  for (const auto &[name, size] : options.sizes)
    extend("size", name + "=" + spell(size));

  using Files = std::initializer_list<std::pair<std::string, ArrayRef<std::string>>>;
  for (const auto &[name, paths] :
       Files{{"data", options.data}, {"weights", options.weights}, {"inputs", options.inputs}})
    for (const std::string &path : paths) {
      llvm::Expected<std::string> fingerprint = getFingerprint(path);
      if (!fingerprint)
        return fingerprint.takeError();
      extend(name, "of " + *fingerprint);
    }
  return settings;
}

static std::string describe(const RunSettings &settings, const std::string &name) {
  auto found = settings.find(name);
  if (found == settings.end())
    return "no --" + name;
  if (name == kConfig)
    return "a config of " + found->second;
  return "--" + name + (found->second.empty() ? "" : " ") + found->second;
}

std::optional<std::string> runner::findDifference(const RunSettings &saved,
                                                  const RunSettings &current) {
  for (const RunSettings *settings : {&saved, &current})
    for (const std::string &name : llvm::make_first_range(*settings))
      if (std::string before = describe(saved, name), now = describe(current, name); before != now)
        return llvm::formatv(
            "{0}, and this run has {1}{2}", before, now,
            name == "decay-steps" ? " (without that flag, the decay ends at --steps)" : "");
  return std::nullopt;
}
