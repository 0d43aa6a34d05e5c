#include "GemmRules.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"

using namespace mlir;
using namespace mlir::te::kernel;

/// False if `setting` is none that the option has.
static bool applySetting(StringRef setting, GemmChoice &choice) {
  auto use = llvm::StringSwitch<std::optional<GemmUse>>(setting)
                 .Case("auto", GemmUse::Auto)
                 .Case("library", GemmUse::Library)
                 .Case("alone", GemmUse::Alone)
                 .Case("fused", GemmUse::Fused)
                 .Default(std::nullopt);
  if (use) {
    choice.use = *use;
    return true;
  }
  if (setting == "eager") {
    choice.isEager = true;
    return true;
  }
  auto [key, number] = setting.split('=');
  if (key == "algorithm") {
    choice.algorithm = number.str();
    return !number.empty() && number.find_first_not_of("0123456789.") == StringRef::npos;
  }
  auto take = [&](std::optional<int64_t> &field, ArrayRef<int64_t> allowed) {
    return !number.getAsInteger(10, field.emplace()) && llvm::is_contained(allowed, *field);
  };
  return (key == "columns" && take(choice.columns, {128, 256})) ||
         (key == "threads" && take(choice.threads, {64, 128, 256})) ||
         (key == "cluster" && take(choice.cluster, {1, 2})) ||
         (key == "stages" && take(choice.stages, {2, 3, 4, 5, 6})) ||
         (key == "raster_group" && take(choice.rasterGroup, {256, 512, 1024, 2048, 4096, 8192}));
}

llvm::Expected<GemmRules> GemmRules::parse(StringRef text) {
  GemmRules rules;
  for (StringRef rule : llvm::split(text, '/')) {
    if (rule.empty())
      continue;
    auto [pattern, settings] = rule.contains(':') ? rule.rsplit(':') : std::pair(StringRef(), rule);
    GemmChoice choice;
    for (StringRef setting : llvm::split(settings, ',')) {
      if (!applySetting(setting, choice))
        return llvm::createStringError(
            "bad setting '" + setting + "' in the GEMM rule '" + rule +
            "'; expected auto, library, alone, fused, eager, columns=128|256, threads=64|128|256, "
            "cluster=1|2, stages=2|...|6, raster_group=256|512|...|8192 or algorithm=NAME");
      rules.settings.push_back({pattern.str(), setting.str()});
    }
    if (choice.use == GemmUse::Library && choice.hasTiling())
      return llvm::createStringError("the GEMM rule '" + rule +
                                     "' gives cuBLASLt a tiling, which only alone and fused take");
  }
  return rules;
}

GemmChoice GemmRules::getFor(StringRef label) const {
  GemmChoice choice;
  for (const Setting &setting : settings)
    if (label.contains(setting.pattern))
      applySetting(setting.text, choice);
  return choice;
}

std::optional<StringRef> GemmRules::findUnmatched(ArrayRef<std::string> labels) const {
  for (const Setting &setting : settings)
    if (!setting.pattern.empty() &&
        llvm::none_of(labels, [&](StringRef label) { return label.contains(setting.pattern); }))
      return setting.pattern;
  return std::nullopt;
}
