// A model of when each command of a step runs, and so of how much communication is hidden.

#ifndef TE_DRIVER_TIMELINE_H
#define TE_DRIVER_TIMELINE_H

#include "te/Driver/Report.h"
#include "llvm/Support/Error.h"

namespace mlir::te {

/// A command starts when the one before it on its stream, and those that it waits for, have ended.
/// A collective takes the latency for each hop, and its bytes at the bandwidth. All ranks are taken
/// to keep pace, and commands that run side by side not to slow each other. Times are microseconds.
class Timeline {
public:
  /// `report` must outlive it.
  explicit Timeline(const Report &report);

  double getStep() const { return step; }
  double getCommunication() const { return communication; }
  /// The part of that during which nothing else runs.
  double getExposed() const;

  /// In Chrome's trace format, which Perfetto opens.
  void printTrace(raw_ostream &os) const;

private:
  struct Span {
    const LaunchReport *launch;
    double start, end;
  };

  std::vector<Span> spans;
  double step = 0, communication = 0;
};

/// Gives each command of a step, but the collectives, its measured time. `json` has an object for
/// each entry, with the microseconds of each label.
llvm::Error setKernelTimes(Report &report, StringRef json);

} // namespace mlir::te

#endif // TE_DRIVER_TIMELINE_H
