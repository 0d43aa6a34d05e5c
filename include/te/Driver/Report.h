// What the compiler made of a program.

#ifndef TE_DRIVER_REPORT_H
#define TE_DRIVER_REPORT_H

#include "mlir/Support/LLVM.h"
#include "te/Support/Remarks.h"

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace mlir::te {

/// One command of the artifact. Its figures are counted at the bounds, not measured.
struct LaunchReport {
  std::string entry;
  /// The command's label, which no other command of the entry has.
  std::string label;
  /// "kernel", "zero", "gemm", "attention" or "collective".
  std::string kind;
  /// The symbol that a kernel launch runs, as a profiler shows it. Equal kernels share one.
  std::string symbol;
  std::vector<std::string> fusedOps;
  std::vector<std::string> inputTypes;
  std::vector<std::string> outputTypes;
  int64_t bytes = 0;
  /// Of matrix products alone.
  int64_t flops = 0;
  /// For attention, the most of any kernel that stands in for cuDNN.
  int64_t registers = 0;
  int64_t spillBytes = 0;
  /// 0 is the caller's.
  int64_t stream = 0;
  /// The labels of the commands on other streams that it starts after.
  std::vector<std::string> waitsFor;
  int64_t spareSms = 0;
  /// Of a collective, whose `bytes` are those that each rank sends.
  std::string group;
  int64_t ranks = 0;
  int64_t hops = 0;
  /// Its time in microseconds, if the user has given that.
  std::optional<double> measured;
  /// Under a tuning, what it runs; see kTuningKeysAttr.
  std::vector<std::string> tuningKeys;
};

struct RemarkReport {
  RemarkKind kind;
  /// Empty when unknown.
  std::string location;
  std::string message;
};

struct Report {
  std::string target;
  /// Every command of every entry, in the artifact's order.
  std::vector<LaunchReport> launches;
  std::vector<RemarkReport> remarks;
  int64_t savedBytes = 0;
  int64_t workspaceBytes = 0;
  /// For the timeline: in GB/s, and microseconds for each hop.
  double linkBandwidth = 0, linkLatency = 0;

  /// The launches of one step, of which quantize_weights is no part.
  int64_t countStepLaunches() const;
  bool hasCollectives() const;

  void printTable(raw_ostream &os) const;
  void printJson(raw_ostream &os) const;
};

} // namespace mlir::te

#endif // TE_DRIVER_REPORT_H
