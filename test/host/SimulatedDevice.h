// Carries out a plan's commands on the CPU, for the runtime's executor.

#ifndef TE_TEST_HOST_SIMULATEDDEVICE_H
#define TE_TEST_HOST_SIMULATEDDEVICE_H

#include "Arena.h"
#include "Simulator.h"
#include "runtime/core/Executor.h"

namespace te::host {

/// A command can touch only the buffers that it names, and finds NaNs wherever a GPU could leave
/// anything. Attention always runs its generic kernels.
class SimulatedDevice final : public runtime::Backend {
public:
  /// The program's kernels come from a HostCompiler. `ranks` has its place in each group.
  SimulatedDevice(const format::Program &program, std::vector<int64_t> ranks);

  Span getSaved() const { return saved.getBytes(); }
  Span getWorkspace() const { return workspace.getBytes(); }

  /// As on a GPU, a run only enqueues. See drainQueues.
  void schedule(const format::Command &command, const runtime::Frame &frame) override;
  std::span<const format::Command *const> getQueue() const { return queue; }
  const runtime::Frame &getFrame() const { return *queuedFrame; }
  void finishEntry();

  /// What a transfer does to this device.
  std::vector<std::byte> read(const format::Address &source, int64_t offset, int64_t bytes);
  void write(const format::Address &target, std::span<const std::byte> bytes);

  int64_t getRank(uint32_t group) const override { return ranks[group]; }
  void launch(const format::Launch &command, const runtime::Frame &frame) override;
  void zero(void *data, int64_t rows, int64_t rowBytes, int64_t pitchBytes,
            const runtime::Frame &frame) override;
  void copy(const runtime::RowCopy &copy, const runtime::Frame &frame) override;
  void gemm(const runtime::GemmCall &call, const runtime::Frame &frame) override;
  void attention(const format::Attention &attention, const runtime::Frame &frame) override;

private:
  void open(Span part);
  void closeAll();
  void spoilScratch(const format::Address &address, int64_t bytes, const runtime::Frame &frame);

  const format::Program &program;
  std::vector<int64_t> ranks;
  std::vector<const format::Command *> queue;
  std::unique_ptr<runtime::Frame> queuedFrame;
  std::vector<const Kernel *> kernels;
  Arena saved, workspace;
};

} // namespace te::host

#endif // TE_TEST_HOST_SIMULATEDDEVICE_H
