// What the tuner tells its user.

#include "te/Tuner/Tuner.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"

#include <chrono>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::tuner;

Progress tuner::showProgress(raw_ostream &os) {
  using Clock = std::chrono::steady_clock;
  return [&os, start = Clock::now()](StringRef activity, size_t done, size_t total) {
    constexpr size_t kWidth = 24;
    if (total == 0 || (done < total && !os.is_displayed()))
      return;
    std::string bar(kWidth * done / total, '#');
    bar.resize(kWidth, '.');
    os << llvm::formatv("{0}[{1}] {2,5:f1} s  {3}: {4} of {5}{6}", os.is_displayed() ? "\r" : "",
                        bar, std::chrono::duration<double>(Clock::now() - start).count(), activity,
                        done, total, done == total ? "\n" : "");
    os.flush();
  };
}

/// Leaves out the problems that keep their defaults, and those of a batch after the first.
static std::string describe(const SettingsByKey &config) {
  SmallVector<std::string> words;
  StringRef last;
  for (const auto &[key, settings] : config)
    if (!settings.empty() && std::exchange(last, settings) != settings)
      words.push_back((Twine(settings) + " for " + key).str());
  return llvm::join(words, "; ");
}

void Outcome::printSummary(raw_ostream &os) const {
  for (const std::string &failure : failures)
    os << "remark: a trial was left out: " << failure << "\n";
  if (llvm::all_of(llvm::make_second_range(config), std::mem_fn(&std::string::empty))) {
    os << llvm::formatv("{0}: none of {1} candidates beat the defaults, at {2:f3} ms a step\n",
                        device, measurements.size(), defaultSeconds * 1e3);
    return;
  }
  os << "   before       after  choice\n";
  for (const Measurement &measured : measurements)
    if (measured.chosen)
      os << llvm::formatv("{0,6:f1} us {1,8:f1} us  {2}\n", measured.secondsBefore * 1e6,
                          measured.seconds * 1e6, describe(measured.config));
  os << llvm::formatv("{0}: {1} candidates; a step takes {2:f3} ms, and {3:f3} by default\n",
                      device, measurements.size(), tunedSeconds * 1e3, defaultSeconds * 1e3);
}

void Outcome::printMeasurementsJson(raw_ostream &os) const {
  llvm::json::Array list;
  for (const Measurement &measured : measurements) {
    llvm::json::Object tried;
    for (const auto &[key, settings] : measured.config)
      tried[key] = settings;
    list.push_back(llvm::json::Object{{"stage", measured.stage},
                                      {"choices", std::move(tried)},
                                      {"us", measured.seconds * 1e6},
                                      {"us_before", measured.secondsBefore * 1e6},
                                      {"chosen", measured.chosen}});
  }
  os << llvm::formatv("{0:2}\n", llvm::json::Value(std::move(list)));
}
