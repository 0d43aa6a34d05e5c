// The graphs of runs that repeat, which the host launches for the price of one kernel.

#ifndef TE_RUNTIME_CUDA_REPLAYS_H
#define TE_RUNTIME_CUDA_REPLAYS_H

#include "runtime/cuda/Kernels.h"

#include <map>
#include <set>

namespace te::runtime {

class Replays {
public:
  Replays(const Driver &driver, const format::Program &program, Kernels &kernels);

  /// Enqueues the run if it has a graph, or has now been seen often enough to get one.
  bool launch(const format::Entry &entry, const Frame &frame);

private:
  struct Run {
    int sightings = 0;
    bool wasBuilt = false;
    Owned<CUgraphExec> graph;
  };

  bool isOrdinary(CUstream stream) const;
  Run &find(const format::Entry &entry, const Frame &frame);
  void build(Run &run, const format::Entry &entry, const Frame &frame);

  const Driver &driver;
  Kernels &kernels;
  std::set<const format::Entry *> entries;
  /// By all that a graph fixes.
  std::map<std::vector<intptr_t>, Run> runs;
  std::vector<intptr_t> key;
  /// Runs that go on repeating earn it, and building spends it. That bounds the time that is lost.
  int credit;
};

} // namespace te::runtime

#endif // TE_RUNTIME_CUDA_REPLAYS_H
