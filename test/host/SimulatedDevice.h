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
  /// The program's kernels come from a HostCompiler.
  explicit SimulatedDevice(const format::Program &program);

  Span getSaved() const { return saved.getBytes(); }
  Span getWorkspace() const { return workspace.getBytes(); }

  void endEntry() noexcept override { workspace.spoil(); }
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
  std::vector<const Kernel *> kernels;
  Arena saved, workspace;
};

} // namespace te::host

#endif // TE_TEST_HOST_SIMULATEDDEVICE_H
