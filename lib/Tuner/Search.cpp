#include "te/Tuner/Tuner.h"

#include "Candidates.h"
#include "TrialCompiler.h"
#include "te/Kernel/TuningKey.h"
#include "llvm/ADT/EquivalenceClasses.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::tuner;
using llvm::Error;
using llvm::Expected;

/// A candidate must gain both of these, which is more than the noise of its timing.
static constexpr double kLeastShare = 0.015, kLeastSeconds = 0.5e-6;
/// Commands with a smaller share of the step are not worth the compiling of their refinements.
static constexpr double kSmallestShare = 0.01;

/// Problems that are chosen together.
using Site = std::vector<std::string>;

static const Report &getReport(const Trial &trial) { return trial.compilation->report; }

static std::string getSettings(const SettingsByKey &config, const std::string &key) {
  return config.contains(key) ? config.at(key) : "";
}

/// Problems are of one site if any trial runs them in one command.
static std::vector<Site> findSites(ArrayRef<Trial> trials) {
  llvm::EquivalenceClasses<StringRef> classes;
  for (const Trial &trial : trials)
    for (const LaunchReport &launch : getReport(trial).launches)
      for (const std::string &key : launch.tuningKeys)
        classes.unionSets(launch.tuningKeys.front(), key);
  std::vector<Site> sites;
  for (const auto *entry : classes)
    if (entry->isLeader())
      sites.emplace_back(classes.member_begin(*entry), classes.member_end());
  return sites;
}

static bool runsPartOf(const LaunchReport &launch, const Site &site) {
  return !launch.tuningKeys.empty() && llvm::is_contained(site, launch.tuningKeys.front());
}

/// Whether each GEMM of `site` runs as the trial asked.
static bool isObeyed(const Trial &trial, const Site &site) {
  return llvm::all_of(llvm::make_filter_range(site, isGemmKey), [&](const std::string &key) {
    return llvm::any_of(getReport(trial).launches, [&](const LaunchReport &launch) {
      return llvm::is_contained(launch.tuningKeys, key) &&
             getSettings(trial.config, key).starts_with(getGemmUse(launch));
    });
  });
}

static bool isCandidate(const Trial &trial, const Site &site, const SettingsByKey &best) {
  return isObeyed(trial, site) && llvm::any_of(site, [&](const std::string &key) {
           return getSettings(trial.config, key) != getSettings(best, key);
         });
}

/// Gives the sites whose choices the compiler declined those of `best`, since what it does instead
/// may be very slow. Returns whether there were any.
static bool withdrawDeclined(Trial &trial, const Trial &best) {
  bool changed = false;
  for (const Site &site : findSites({best, trial})) {
    if (isObeyed(trial, site))
      continue;
    changed = true;
    for (const std::string &key : site) {
      trial.config.erase(key);
      if (best.config.contains(key))
        trial.config[key] = best.config.at(key);
    }
  }
  return changed;
}

/// What timing a launch alone adds to it. Left in, it would favour every fusion.
static double estimateOverhead(ArrayRef<Timing> timings) {
  std::vector<double> overheads;
  for (const Timing &timing : timings) {
    auto count = llvm::count_if(timing.launches, [](double seconds) { return seconds > 0; });
    overheads.push_back((llvm::sum_of(timing.launches) - timing.step) /
                        double(std::max<int64_t>(count, 1)));
  }
  llvm::sort(overheads);
  return std::max(overheads[overheads.size() / 2], 0.0);
}

static double getSeconds(const Trial &trial, const Timing &timing, const Site &site,
                         double overhead) {
  double total = 0;
  for (auto [launch, seconds] : llvm::zip_equal(getReport(trial).launches, timing.launches))
    if (runsPartOf(launch, site))
      total += std::max(seconds - overhead, 0.0);
  return total;
}

namespace {

class Search {
public:
  Search(TrialCompiler &compiler, StepTimer &timer, const Progress &progress, Outcome &outcome)
      : compiler(compiler), timer(timer), progress(progress), outcome(outcome) {}

  Error run() {
    if (Error error = compileBest("defaults"))
      return error;
    const Trial defaults = best;
    // Saying what the defaults came to lets the trials build on them.
    for (const LaunchReport &launch : getReport(best).launches)
      if (!launch.tuningKeys.empty() && isGemmKey(launch.tuningKeys.front()))
        best.config[launch.tuningKeys.front()] = getGemmUse(launch).str();

    Expected<Timing> before = improve("GEMMs", proposeGemms(getReport(best)));
    if (!before)
      return before.takeError();
    Expected<std::vector<std::vector<std::string>>> algorithms =
        timer.listAlgorithms(*best.compilation);
    if (!algorithms)
      return algorithms.takeError();
    Candidates refinements = proposeRefinements(getReport(best), best.config, *algorithms);
    for (auto [launch, seconds] : llvm::zip_equal(getReport(defaults).launches, before->launches))
      if (seconds - estimateOverhead(*before) < kSmallestShare * before->step)
        for (const std::string &key : launch.tuningKeys)
          refinements.erase(key);
    if (Error error = improve("details", refinements).takeError())
      return error;
    return confirm(defaults);
  }

private:
  void compile(StringRef stage, MutableArrayRef<Trial> trials) {
    std::string activity = ("compiling " + stage).str();
    progress(activity, 0, trials.size());
    compiler.compile(trials, [&](size_t done) { progress(activity, done, trials.size()); });
  }

  Error compileBest(StringRef stage) {
    best = {best.config};
    compile(stage, best);
    return best.compilation ? Error::success() : llvm::createStringError(best.error);
  }

  Expected<std::vector<Timing>> time(StringRef stage, ArrayRef<Trial> trials) {
    std::string activity = ("timing " + stage).str();
    auto programs =
        llvm::map_to_vector(trials, [](const Trial &trial) { return &*trial.compilation; });
    return timer.time(programs,
                      [&](size_t done, size_t total) { progress(activity, done, total); });
  }

  /// The best so far, and then those trials that compile and try something.
  std::vector<Trial> makeTrials(StringRef stage, const Candidates &candidates) {
    std::vector<Trial> proposed;
    for (const auto &[key, list] : candidates) {
      proposed.resize(std::max(proposed.size(), list.size()), {best.config});
      for (auto [trial, settings] : llvm::zip(proposed, list))
        if (!settings.empty())
          trial.config[key] = settings;
    }
    compile(stage, proposed);

    std::vector<Trial> trials = {best}, amended;
    auto admit = [&](Trial &trial) {
      if (!trial.compilation)
        outcome.failures.push_back(trial.error);
      else if (trial.config != best.config)
        trials.push_back(std::move(trial));
    };
    for (Trial &trial : proposed) {
      if (trial.compilation && withdrawDeclined(trial, best))
        amended.push_back({trial.config});
      else
        admit(trial);
    }
    // Their kernels are all compiled by now.
    compiler.compile(amended, [](size_t) {});
    llvm::for_each(amended, admit);
    return trials;
  }

  /// Returns the timing of what was best before.
  Expected<Timing> improve(StringRef stage, const Candidates &candidates) {
    std::vector<Trial> trials = makeTrials(stage, candidates);
    Expected<std::vector<Timing>> timings = time(stage, trials);
    if (!timings)
      return timings.takeError();
    for (const Site &site : findSites(trials))
      choose(stage, site, trials, *timings);
    if (Error error = compileBest(("the best " + stage).str()))
      return error;
    return timings->front();
  }

  void choose(StringRef stage, const Site &site, ArrayRef<Trial> trials, ArrayRef<Timing> timings) {
    double overhead = estimateOverhead(timings);
    double before = getSeconds(trials.front(), timings.front(), site, overhead);
    size_t first = outcome.measurements.size();
    for (auto [trial, timing] : llvm::zip_equal(trials, timings)) {
      if (!isCandidate(trial, site, trials.front().config))
        continue;
      Measurement &measured = outcome.measurements.emplace_back(
          Measurement{stage.str(), {}, getSeconds(trial, timing, site, overhead), before, false});
      for (const std::string &key : site)
        measured.config[key] = getSettings(trial.config, key);
    }

    auto tried = MutableArrayRef(outcome.measurements).drop_front(first);
    Measurement *fastest = std::ranges::min_element(tried, {}, &Measurement::seconds);
    if (tried.empty() || before - fastest->seconds < std::max(kLeastShare * before, kLeastSeconds))
      return;
    fastest->chosen = true;
    for (const auto &[key, settings] : fastest->config)
      if (!settings.empty())
        best.config[key] = settings;
  }

  /// Problems that are faster alone may still be slower together, as when they draw more power.
  Error confirm(const Trial &defaults) {
    Expected<std::vector<Timing>> timings = time("whole steps", {defaults, best});
    if (!timings)
      return timings.takeError();
    outcome.defaultSeconds = timings->front().step;
    outcome.tunedSeconds = timings->back().step;
    for (const LaunchReport &launch : getReport(defaults).launches)
      for (const std::string &key : launch.tuningKeys)
        outcome.config[key] = "";
    if (outcome.tunedSeconds < outcome.defaultSeconds &&
        llvm::any_of(outcome.measurements, std::mem_fn(&Measurement::chosen)))
      for (const auto &[key, settings] : best.config)
        outcome.config[key] = settings;
    return Error::success();
  }

  TrialCompiler &compiler;
  StepTimer &timer;
  const Progress &progress;
  Outcome &outcome;
  Trial best;
};

} // namespace

Expected<Outcome> tuner::tune(ModuleOp module, const CompileOptions &options, StepTimer &timer,
                              KernelCompiler &kernelCompiler, const Progress &progress) {
  Outcome outcome{.device = timer.getDeviceName()};
  TrialCompiler compiler(module, options, kernelCompiler);
  if (Error error = Search(compiler, timer, progress, outcome).run())
    return error;
  return outcome;
}
