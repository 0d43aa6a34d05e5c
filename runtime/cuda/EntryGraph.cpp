#include "runtime/cuda/EntryGraph.h"
#include "runtime/core/Error.h"

#include <algorithm>
#include <map>
#include <set>

namespace te::runtime {
namespace {

class GraphBuilder final : public Backend {
public:
  GraphBuilder(const Driver &driver, Kernels &kernels, CUgraph graph)
      : driver(driver), kernels(kernels), graph(graph) {}

  void schedule(const format::Command &command, const Frame &frame) override {
    lane = &lanes[command.stream()];
    if (const format::Signal *signal = command.action_as_Signal()) {
      events[signal->event()] = lane->predecessors;
    } else if (const format::Wait *wait = command.action_as_Wait()) {
      const std::set<CUgraphNode> &awaited = events[wait->event()];
      lane->predecessors.insert(awaited.begin(), awaited.end());
      lane->followsOwnKernel = false;
    } else {
      execute(command, frame);
    }
  }

  void launch(const format::Launch &launch, const Frame &frame) override {
    CUgraphNodeParams parameters{.type = CU_GRAPH_NODE_TYPE_KERNEL};
    parameters.kernel = kernels.bind(launch, frame);
    const std::vector predecessors(lane->predecessors.begin(), lane->predecessors.end());
    const CUgraphEdgeData early{.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                                .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
    CUgraphNode node = nullptr;
    TE_CHECKED(driver, cuGraphAddNode, &node, graph, predecessors.data(),
               lane->followsOwnKernel && kernels.canStartEarly ? &early : nullptr,
               predecessors.size(), &parameters);
    *lane = {{node}, true};
  }

  void zero(void *, int64_t, int64_t, int64_t, const Frame &) override { refuse(); }
  void copy(const RowCopy &, const Frame &) override { refuse(); }
  void gemm(const GemmCall &, const Frame &) override { refuse(); }

private:
  /// What stands for a stream.
  struct Lane {
    std::set<CUgraphNode> predecessors;
    bool followsOwnKernel = false;
  };

  [[noreturn]] static void refuse() { fail(TE_INTERNAL_ERROR, "a graph holds only kernels"); }

  const Driver &driver;
  Kernels &kernels;
  CUgraph graph;
  std::map<uint32_t, Lane> lanes;
  std::map<uint32_t, std::set<CUgraphNode>> events;
  Lane *lane = nullptr;
};

} // namespace

bool canBuildGraph(const format::Entry &entry) {
  return std::all_of(entry.commands()->begin(), entry.commands()->end(),
                     [](const format::Command *command) {
                       const format::Launch *launch = command->action_as_Launch();
                       return (launch && launch->spare_sms() == 0) || format::isEvent(*command);
                     });
}

Owned<CUgraphExec> buildGraph(const Driver &driver, Kernels &kernels, const format::Entry &entry,
                              const Frame &frame) {
  CUgraph graph = nullptr;
  TE_CHECKED(driver, cuGraphCreate, &graph, 0);
  const Owned<CUgraph> owner(graph, driver.cuGraphDestroy);
  GraphBuilder builder(driver, kernels, graph);
  for (const format::Command *command : *entry.commands())
    builder.schedule(*command, frame);
  CUgraphExec executable = nullptr;
  TE_CHECKED(driver, cuGraphInstantiateWithFlags, &executable, graph, 0);
  return {executable, driver.cuGraphExecDestroy};
}

} // namespace te::runtime
