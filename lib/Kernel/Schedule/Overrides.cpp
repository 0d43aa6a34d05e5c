#include "Schedule.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"

using namespace mlir;
using namespace mlir::te::kernel;

llvm::Expected<Overrides> Overrides::parse(StringRef text) {
  Overrides overrides;
  for (StringRef rule : llvm::split(text, '/')) {
    if (rule.empty())
      continue;
    auto [pattern, settings] = rule.contains(':') ? rule.split(':') : std::pair(StringRef(), rule);
    for (StringRef setting : llvm::split(settings, ',')) {
      auto [name, number] = setting.split('=');
      auto key = llvm::StringSwitch<std::optional<int64_t> Preferences::*>(name)
                     .Case("threads", &Preferences::threads)
                     .Case("width", &Preferences::width)
                     .Case("threads_per_row", &Preferences::threadsPerRow)
                     .Case("tile_rows", &Preferences::tileRows)
                     .Case("rows_per_thread", &Preferences::rowsPerThread)
                     .Case("prefetch", &Preferences::prefetch)
                     .Case("occupancy", &Preferences::occupancy)
                     .Case("reversed", &Preferences::reversed)
                     .Default(nullptr);
      int64_t value = 0, least = name == "prefetch" || name == "reversed" ? 0 : 1;
      if (!key || number.getAsInteger(10, value) || value < least || value > (1 << 16))
        return llvm::createStringError(
            "bad setting '" + setting + "' in the schedule '" + rule +
            "'; expected threads, threads_per_row, width, tile_rows, rows_per_thread, prefetch, "
            "occupancy or reversed with a number up to 65536, as in tile_rows=16");
      overrides.settings.push_back({pattern.str(), key, value});
    }
  }
  return overrides;
}

Preferences Overrides::getFor(StringRef kernelName) const {
  Preferences preferences;
  for (const Setting &setting : settings)
    if (kernelName.contains(setting.pattern))
      preferences.*setting.key = setting.value;
  return preferences;
}
