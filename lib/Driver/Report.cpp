#include "te/Driver/Report.h"

#include "dialects/te/Signature.h"
#include "te/Driver/Timeline.h"
#include "te/Support/Text.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Format.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"

using namespace mlir;
using namespace mlir::te;
namespace json = llvm::json;

namespace {

/// `count` in the largest of `units` that it reaches, each `step` times the one before.
std::string withUnit(int64_t count, double step, ArrayRef<StringRef> units) {
  if (double(count) < step)
    return StringRef(llvm::formatv("{0} {1}", count, units.front()).str()).rtrim().str();
  auto value = double(count);
  for (; value >= step && units.size() > 1; units = units.drop_front())
    value /= step;
  return llvm::formatv("{0:f1} {1}", value, units.front());
}

/// MiB is the largest unit, so that totals compare at a glance.
std::string formatBytes(int64_t bytes) { return withUnit(bytes, 1024, {"B", "KiB", "MiB"}); }

std::string formatFlops(int64_t flops) {
  return flops ? withUnit(flops, 1000, {"", "k", "M", "G", "T", "P"}) : "";
}

/// Each element type once, leaving out scalars and flags unless there is nothing else.
std::string summarizeTypes(ArrayRef<std::string> types) {
  SetVector<StringRef> tensors, scalars;
  for (StringRef type : types) {
    auto [element, shape] = type.split('[');
    (shape.empty() || shape.starts_with("]") ? scalars : tensors).insert(element);
  }
  return llvm::join(tensors.empty() ? scalars : tensors, ",");
}

/// Such as "rope x2, copy".
std::string summarizeOps(ArrayRef<std::string> ops) {
  llvm::MapVector<StringRef, int> counts;
  for (StringRef op : ops)
    ++counts[op];
  SmallVector<std::string> parts;
  for (auto [op, count] : counts)
    parts.push_back(count == 1 ? op.str() : llvm::formatv("{0} x{1}", op, count).str());
  return llvm::join(parts, ", ");
}

using Row = std::array<std::string, 8>;

Row getRow(const LaunchReport &launch) {
  std::string types;
  if (!launch.outputTypes.empty())
    types = summarizeTypes(launch.inputTypes) + " -> " + summarizeTypes(launch.outputTypes);
  bool isKernel = launch.kind == "kernel";
  return {"  " + makePrintable(launch.label),
          launch.kind + (launch.stream ? " @" + std::to_string(launch.stream) : ""),
          types,
          formatBytes(launch.bytes),
          formatFlops(launch.flops),
          isKernel ? std::to_string(launch.registers) : "",
          isKernel ? std::to_string(launch.spillBytes) : "",
          makePrintable(summarizeOps(launch.fusedOps))};
}

void printRows(raw_ostream &os, ArrayRef<Row> rows) {
  constexpr std::array<bool, 8> kIsNumber = {false, false, false, true, true, true, true, false};
  // A longer cell sticks out of its own row, and does not widen the others.
  constexpr size_t kWidest = 120;
  std::array<size_t, 8> widths = {};
  for (const Row &row : rows)
    for (auto [cell, width] : llvm::zip(row, widths))
      width = cell.size() > kWidest ? width : std::max(width, cell.size());
  for (const Row &row : rows) {
    std::string line;
    llvm::raw_string_ostream cells(line);
    for (auto [cell, width, isNumber] : llvm::zip(row, widths, kIsNumber))
      cells << (isNumber ? llvm::right_justify(cell, width) : llvm::left_justify(cell, width))
            << "  ";
    os << StringRef(line).rtrim() << "\n";
  }
}

void printLaunch(json::OStream &out, const LaunchReport &launch) {
  auto list = [](ArrayRef<std::string> texts) {
    return json::Array(llvm::map_range(texts, toJsonString));
  };
  out.attribute("entry", toJsonString(launch.entry));
  out.attribute("label", toJsonString(launch.label));
  out.attribute("kind", launch.kind);
  if (!launch.symbol.empty())
    out.attribute("symbol", launch.symbol);
  out.attribute("fused_ops", list(launch.fusedOps));
  out.attribute("inputs", list(launch.inputTypes));
  out.attribute("outputs", list(launch.outputTypes));
  out.attribute("bytes", launch.bytes);
  out.attribute("flops", launch.flops);
  out.attribute("registers", launch.registers);
  out.attribute("spill_bytes", launch.spillBytes);
  out.attribute("stream", launch.stream);
  out.attribute("waits_for", list(launch.waitsFor));
  out.attribute("spare_sms", launch.spareSms);
  if (launch.ranks > 0) {
    out.attribute("group", toJsonString(launch.group));
    out.attribute("ranks", launch.ranks);
  }
}

StringRef describeKernelTimes(const Report &report) {
  auto isMeasured = [](const LaunchReport &launch) { return launch.measured.has_value(); };
  return llvm::any_of(report.launches, isMeasured) ? "given" : "estimated";
}

void printTimeline(raw_ostream &os, const Report &report) {
  Timeline timeline(report);
  double all = timeline.getCommunication();
  os << llvm::formatv("modelled at {0:f0} GB/s and {1:f1} us a hop, with {2} kernel times: a step "
                      "takes {3:f0} us; {4:f0} of {5:f0} us of communication are exposed, {6:p0} "
                      "hidden\n",
                      report.linkBandwidth, report.linkLatency, describeKernelTimes(report),
                      timeline.getStep(), timeline.getExposed(), all,
                      all > 0 ? std::max(1 - timeline.getExposed() / all, 0.0) : 0);
}

json::Object describeTimeline(const Report &report) {
  Timeline timeline(report);
  return json::Object{
      {"link_bandwidth_gbps", report.linkBandwidth},     {"link_latency_us", report.linkLatency},
      {"kernel_times", describeKernelTimes(report)},     {"step_us", timeline.getStep()},
      {"communication_us", timeline.getCommunication()}, {"exposed_us", timeline.getExposed()}};
}

} // namespace

int64_t Report::countStepLaunches() const {
  return llvm::count_if(
      launches, [](const LaunchReport &launch) { return launch.entry != kQuantizeWeightsEntry; });
}

bool Report::hasCollectives() const {
  return llvm::any_of(launches, [](const LaunchReport &launch) { return launch.ranks > 0; });
}

void Report::printTable(raw_ostream &os) const {
  SmallVector<Row, 0> rows = {
      {"launch", "kind", "types", "bytes", "FLOPs", "regs", "spill", "ops"}};
  StringRef entry;
  for (const LaunchReport &launch : launches) {
    if (std::exchange(entry, launch.entry) != launch.entry)
      rows.push_back({launch.entry});
    rows.push_back(getRow(launch));
  }
  printRows(os, rows);
  os << "\n";
  for (const RemarkReport &remark : remarks)
    os << "remark: " << makePrintable(remark.location) << (remark.location.empty() ? "" : ": ")
       << makePrintable(remark.message) << "\n";
  if (hasCollectives())
    printTimeline(os, *this);
  os << llvm::formatv("{0}: {1} launches a step, {2} saved, {3} of workspace\n", target,
                      countStepLaunches(), formatBytes(savedBytes), formatBytes(workspaceBytes));
}

void Report::printJson(raw_ostream &os) const {
  json::OStream out(os, /*IndentSize=*/2);
  out.object([&] {
    out.attribute("target", target);
    out.attribute("launches", countStepLaunches());
    out.attribute("saved_bytes", savedBytes);
    out.attribute("workspace_bytes", workspaceBytes);
    if (hasCollectives())
      out.attribute("timeline", describeTimeline(*this));
    out.attributeArray("commands", [&] {
      for (const LaunchReport &launch : launches)
        out.object([&] { printLaunch(out, launch); });
    });
    out.attributeArray("remarks", [&] {
      for (const RemarkReport &remark : remarks)
        out.value(json::Object{{"kind", stringifyRemarkKind(remark.kind)},
                               {"location", toJsonString(remark.location)},
                               {"message", toJsonString(remark.message)}});
    });
  });
  os << "\n";
}
