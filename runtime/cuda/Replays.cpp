#include "runtime/cuda/Replays.h"
#include "runtime/core/Error.h"
#include "runtime/cuda/EntryGraph.h"

#include <algorithm>

namespace te::runtime {

/// Beside an H200 the host took 7 us for a graph, 5 for one launch, and 11 for two.
static constexpr size_t kFewestCommands = 2;
static constexpr int kSightings = 3;
/// Equal layers share a program, and each has its own addresses.
static constexpr int kMostRuns = 1024;
/// An estimate, not measured: building a graph costs what so many of its replays save.
static constexpr int kGraphCost = 8;
static constexpr int kMostCredit = kGraphCost * kMostRuns / 4;

Replays::Replays(const Driver &driver, const format::Program &program, Kernels &kernels)
    : driver(driver), kernels(kernels), credit(kMostCredit) {
  for (const format::Entry *entry : *program.entries())
    if (entry->commands()->size() >= kFewestCommands && canBuildGraph(*entry))
      entries.insert(entry);
}

/// A graph cannot be launched into a capture, and would not keep to a green context's share.
bool Replays::isOrdinary(CUstream stream) const {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  TE_CHECKED(driver, cuStreamIsCapturing, stream, &status);
  if (status != CU_STREAM_CAPTURE_STATUS_NONE)
    return false;
  CUgreenCtx green = nullptr;
  TE_CHECKED(driver, cuStreamGetGreenCtx, stream, &green);
  return !green;
}

Replays::Run &Replays::find(const format::Entry &entry, const Frame &frame) {
  key = {reinterpret_cast<intptr_t>(&entry), frame.record};
  const std::span dimensions = frame.sizes.getDimensions();
  key.insert(key.end(), dimensions.begin(), dimensions.end());
  for (const std::span buffer : frame.buffers)
    key.push_back(reinterpret_cast<intptr_t>(buffer.data()));
  if (auto found = runs.find(key); found != runs.end())
    return found->second;
  if (runs.size() == kMostRuns) {
    const RelaxedCapture relaxed(driver);
    std::erase_if(runs, [](const auto &each) { return !each.second.graph; });
    if (runs.size() > kMostRuns / 2)
      runs.clear();
  }
  return runs[key];
}

void Replays::build(Run &run, const format::Entry &entry, const Frame &frame) {
  const RelaxedCapture relaxed(driver);
  credit -= kGraphCost;
  run.wasBuilt = true;
  try {
    run.graph = buildGraph(driver, kernels, entry, frame);
  } catch (const Error &error) {
    // The framework's allocator may hold all memory, and the commands themselves need none.
    if (error.getCode() != TE_OUT_OF_MEMORY)
      throw;
  }
}

bool Replays::launch(const format::Entry &entry, const Frame &frame) {
  auto *stream = static_cast<CUstream>(frame.stream);
  if (!entries.contains(&entry) || !isOrdinary(stream))
    return false;
  Run &run = find(entry, frame);
  if (run.sightings == kSightings)
    credit = std::min(credit + 1, kMostCredit);
  else
    ++run.sightings;
  if (run.sightings == kSightings && !run.wasBuilt && credit >= kGraphCost)
    build(run, entry, frame);
  if (run.graph)
    TE_CHECKED(driver, cuGraphLaunch, run.graph.get(), stream);
  return run.graph != nullptr;
}

} // namespace te::runtime
