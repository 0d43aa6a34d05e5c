#include "Candidates.h"

#include "te/Kernel/Parts.h"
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
static constexpr StringLiteral kTilings[] = {"cluster=1", "stripe=1024", "stripe=4096", "stages=3"};
static constexpr StringLiteral kEpilogueSchedules[] = {"rows=1", "rows=2", "prefetch=2", "band=64"};
static constexpr StringLiteral kSchedules[] = {
    "threads=128", "threads=256", "threads=512", "band=16",    "band=32",    "band=64",
    "width=256",   "rows=1",      "rows=2",      "prefetch=1", "prefetch=3", "reversed=0"};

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
  return launch.parts.size() == 1 ? "alone" : "fused";
}

Candidates tuner::proposeGemms(const Report &report) {
  Candidates candidates;
  for (const LaunchReport &launch : report.launches)
    for (const std::string &part : llvm::make_filter_range(launch.parts, isGemmPart)) {
      candidates[part] = {std::begin(kGemmUses), std::end(kGemmUses)};
      // No library has grouped GEMMs.
      if (StringRef(launch.fusedOps.front()).contains("grouped"))
        candidates[part].front().clear();
    }
  return candidates;
}

Candidates tuner::proposeRefinements(const Report &report, const ChoiceMap &choices,
                                     ArrayRef<std::vector<std::string>> algorithms) {
  Candidates candidates;
  auto propose = [&](const std::string &part, ArrayRef<StringLiteral> settings) {
    StringRef present = choices.contains(part) ? StringRef(choices.at(part)) : "";
    for (StringRef setting : settings)
      candidates[part].push_back(change(present, setting));
  };
  // Equal problems are one part, whose first launch speaks for all.
  auto isNew = [&](const std::string &part) { return !candidates.contains(part); };
  for (auto [launch, offered] : llvm::zip_equal(report.launches, algorithms)) {
    if (launch.parts.empty() || (isGemmPart(launch.parts.front()) && !isNew(launch.parts.front())))
      continue;
    const std::string &first = launch.parts.front();
    if (!isGemmPart(first)) {
      // The kernels of a batch change together, or else they would fall apart.
      for (const std::string &part : llvm::make_filter_range(launch.parts, isNew))
        propose(part, kSchedules);
    } else if (launch.kind == "gemm") {
      for (const std::string &algorithm : llvm::drop_begin(offered, !offered.empty()))
        candidates[first].push_back("library,algorithm=" + algorithm);
    } else {
      propose(first, kTilings);
      for (const std::string &epilogue :
           llvm::make_filter_range(llvm::drop_begin(launch.parts), isNew)) {
        candidates[epilogue].resize(std::size(kTilings));
        propose(epilogue, kEpilogueSchedules);
      }
    }
  }
  return candidates;
}
