#include "Candidates.h"

#include "te/Kernel/TuningKey.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::tuner;

static constexpr StringLiteral kGemmUses[] = {"library",
                                              "alone,columns=256,threads=64",
                                              "alone,columns=256,threads=128",
                                              "alone,columns=128,threads=128",
                                              "fused,columns=256,threads=64",
                                              "fused,columns=256,threads=128",
                                              "fused,columns=256,threads=256",
                                              "fused,columns=128,threads=128",
                                              "fused,columns=128,threads=256"};
static constexpr StringLiteral kMmaSyncUses[] = {
    "library", "alone,threads=128", "alone,threads=256", "fused,threads=128", "fused,threads=256"};
static constexpr StringLiteral kTilings[] = {"cluster=1", "raster_group=1024", "raster_group=4096",
                                             "stages=3"};
static constexpr StringLiteral kEpilogueSchedules[] = {"rows_per_thread=1", "rows_per_thread=2",
                                                       "prefetch=2", "tile_rows=64"};
static constexpr StringLiteral kSchedules[] = {
    "threads=128",       "threads=256",  "threads=512", "tile_rows=16",
    "tile_rows=32",      "tile_rows=64", "width=256",   "rows_per_thread=1",
    "rows_per_thread=2", "prefetch=1",   "prefetch=3",  "reversed=0"};

/// `settings`, with `setting` in the place of any other value of its key.
static std::string change(StringRef settings, StringRef setting) {
  SmallVector<StringRef> words;
  llvm::SplitString(settings, words, ",");
  llvm::erase_if(words,
                 [&](StringRef word) { return word.split('=').first == setting.split('=').first; });
  words.push_back(setting);
  return llvm::join(words, ",");
}

StringRef tuner::getGemmUse(const LaunchReport &launch) {
  if (launch.kind == "gemm")
    return "library";
  return launch.tuningKeys.size() == 1 ? "alone" : "fused";
}

Candidates tuner::proposeGemms(const Report &report) {
  Candidates candidates;
  ArrayRef<StringLiteral> uses =
      report.target == "sm_90a" ? ArrayRef(kGemmUses) : ArrayRef(kMmaSyncUses);
  for (const LaunchReport &launch : report.launches)
    for (const std::string &key : llvm::make_filter_range(launch.tuningKeys, isGemmKey)) {
      candidates[key] = {uses.begin(), uses.end()};
      // No library has grouped GEMMs.
      if (StringRef(launch.fusedOps.front()).contains("grouped"))
        candidates[key].front().clear();
    }
  return candidates;
}

Candidates tuner::proposeRefinements(const Report &report, const SettingsByKey &config,
                                     ArrayRef<std::vector<std::string>> algorithms) {
  Candidates candidates;
  auto propose = [&](const std::string &key, ArrayRef<StringLiteral> settings) {
    StringRef present = config.contains(key) ? StringRef(config.at(key)) : "";
    for (StringRef setting : settings)
      candidates[key].push_back(change(present, setting));
  };
  // Equal problems have one key, whose first launch speaks for all.
  auto isNew = [&](const std::string &key) { return !candidates.contains(key); };
  for (auto [launch, offered] : llvm::zip_equal(report.launches, algorithms)) {
    if (launch.tuningKeys.empty() ||
        (isGemmKey(launch.tuningKeys.front()) && !isNew(launch.tuningKeys.front())))
      continue;
    const std::string &first = launch.tuningKeys.front();
    if (!isGemmKey(first)) {
      // The kernels of a batch change together, or else they would fall apart.
      for (const std::string &key : llvm::make_filter_range(launch.tuningKeys, isNew))
        propose(key, kSchedules);
    } else if (launch.kind == "gemm") {
      for (const std::string &algorithm : llvm::drop_begin(offered, !offered.empty()))
        candidates[first].push_back("library,algorithm=" + algorithm);
    } else {
      propose(first, kTilings);
      for (const std::string &epilogue :
           llvm::make_filter_range(llvm::drop_begin(launch.tuningKeys), isNew)) {
        candidates[epilogue].resize(std::size(kTilings));
        propose(epilogue, kEpilogueSchedules);
      }
    }
  }
  return candidates;
}
