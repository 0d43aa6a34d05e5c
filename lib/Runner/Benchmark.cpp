#include "Benchmark.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::runner;

/// The seconds that `entries` take, averaged over `repeats` calls in a row.
static llvm::Expected<double> sample(Backend &backend, ArrayRef<func::FuncOp> entries, bool record,
                                     int repeats) {
  llvm::Expected<double> seconds = backend.measure([&]() -> llvm::Error {
    for (int repeat = 0; repeat < repeats; ++repeat)
      if (llvm::Error error = runEntries(backend, entries, record))
        return error;
    return llvm::Error::success();
  });
  if (seconds)
    *seconds /= repeats;
  return seconds;
}

static llvm::Error printTime(StringRef label, Backend &backend, ArrayRef<func::FuncOp> entries,
                             bool record) {
  // A sample is long enough to hide the latency of its first launch.
  constexpr double kSampleSeconds = 0.02;
  constexpr double kMostRepeats = 100;
  std::array<double, 7> samples{};

  double warmUp = 0;
  if (llvm::Error error = sample(backend, entries, record, 1).moveInto(warmUp))
    return error;
  int repeats = int(std::clamp(kSampleSeconds / warmUp, 1.0, kMostRepeats));
  for (double &seconds : samples)
    if (llvm::Error error = sample(backend, entries, record, repeats).moveInto(seconds))
      return error;
  llvm::sort(samples);
  if (backend.reports())
    llvm::outs() << llvm::formatv("{0,-16} {1,10:f4} ms  ({2:f4} to {3:f4})\n", label,
                                  samples[samples.size() / 2] * 1e3, samples.front() * 1e3,
                                  samples.back() * 1e3);
  return llvm::Error::success();
}

llvm::Error runner::benchmark(Backend &backend, const Schedule &schedule, bool record) {
  for (func::FuncOp entry : llvm::concat<const func::FuncOp>(schedule.setup, schedule.step))
    if (llvm::Error error = printTime(entry.getName(), backend, entry, record))
      return error;
  return printTime("step", backend, schedule.step, record);
}
