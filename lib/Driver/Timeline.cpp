#include "te/Driver/Timeline.h"

#include "dialects/plan/Streams.h"
#include "dialects/te/Signature.h"
#include "te/Support/Text.h"
#include "te/Target/Speeds.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/Support/JSON.h"

#include <set>

using namespace mlir;
using namespace mlir::te;
namespace json = llvm::json;

static bool isInStep(const LaunchReport &launch) { return launch.entry != kQuantizeWeightsEntry; }

static bool isTransfer(const LaunchReport &launch) { return launch.ranks > 0; }

static double estimate(const LaunchReport &launch) {
  bool isFp8 =
      llvm::any_of(launch.inputTypes, [](StringRef type) { return type.starts_with("f8"); });
  auto busy = double(std::max<int64_t>(speeds::kMultiprocessors - launch.spareSms, 1));
  return speeds::kLaunch +
         std::max(double(launch.flops) / (speeds::kFlops * busy * (isFp8 ? 2 : 1)),
                  double(launch.bytes) / speeds::kBytes);
}

static double getDuration(const LaunchReport &launch, const Report &report) {
  if (!isTransfer(launch))
    return launch.measured.value_or(estimate(launch));
  return double(launch.hops) * report.linkLatency +
         double(launch.bytes) / (report.linkBandwidth * 1e3);
}

Timeline::Timeline(const Report &report) {
  StringRef entry;
  std::array<double, plan::kStreams> streams{};
  llvm::StringMap<double> ends;
  for (const LaunchReport &launch : llvm::make_filter_range(report.launches, isInStep)) {
    if (std::exchange(entry, launch.entry) != launch.entry)
      streams.fill(step);
    double start = streams[launch.stream];
    for (StringRef label : launch.waitsFor)
      start = std::max(start, ends.lookup(label));
    double end = start + getDuration(launch, report);
    streams[launch.stream] = ends[launch.label] = end;
    step = std::max(step, end);
    communication += isTransfer(launch) ? end - start : 0;
    spans.push_back({&launch, start, end});
  }
}

double Timeline::getExposed() const {
  // Something runs at every moment, so what kernels do not cover is a transfer's alone.
  std::vector<Span> sorted = spans;
  llvm::sort(sorted, [](const Span &lhs, const Span &rhs) { return lhs.start < rhs.start; });
  double exposed = 0, covered = 0;
  for (const Span &span : sorted) {
    if (isTransfer(*span.launch))
      continue;
    exposed += std::max(span.start - covered, 0.0);
    covered = std::max(covered, span.end);
  }
  return exposed + step - covered;
}

void Timeline::printTrace(raw_ostream &os) const {
  json::Array events;
  std::set<int64_t> streams;
  for (auto [launch, start, end] : spans) {
    int64_t stream = launch->stream;
    if (streams.insert(stream).second)
      events.push_back(json::Object{
          {"name", "thread_name"},
          {"ph", "M"},
          {"pid", 1},
          {"tid", stream + 1},
          {"args", json::Object{{"name", "stream " + std::to_string(stream) + " (modelled)"}}}});
    events.push_back(json::Object{
        {"name", toJsonString(launch->entry + ": " + launch->label)},
        {"cat", launch->kind},
        {"ph", "X"},
        {"pid", 1},
        {"tid", stream + 1},
        // In whole nanoseconds, as a viewer keeps them, so that neighbours do not seem to overlap.
        {"ts", std::round(start * 1e3) / 1e3},
        {"dur", (std::round(end * 1e3) - std::round(start * 1e3)) / 1e3},
        {"args", json::Object{{"bytes", launch->bytes}, {"flops", launch->flops}}}});
  }
  os << json::Value(json::Object{{"traceEvents", std::move(events)}}) << "\n";
}

llvm::Error te::setKernelTimes(Report &report, StringRef text) {
  llvm::Expected<json::Value> parsed = parseJson(text);
  if (!parsed)
    return llvm::createStringError("it " + llvm::toString(parsed.takeError()));
  json::Object *entries = parsed->getAsObject();
  if (!entries)
    return llvm::createStringError("it must hold an object, with a key for each entry");
  for (LaunchReport &launch : report.launches) {
    if (!isInStep(launch) || isTransfer(launch))
      continue;
    json::Object *times = entries->getObject(launch.entry);
    launch.measured = times ? times->getNumber(launch.label) : std::nullopt;
    if (!times || !launch.measured || !(*launch.measured >= 0 && std::isfinite(*launch.measured)))
      return llvm::createStringError("it has no time for '" + launch.label + "' of " +
                                     launch.entry);
    times->erase(launch.label);
  }
  for (const auto &[entry, times] : *entries)
    if (const json::Object *rest = times.getAsObject(); !rest || !rest->empty())
      return llvm::createStringError("it has times for " + entry.str() +
                                     " that are of no kernel of this program's step");
  return llvm::Error::success();
}
