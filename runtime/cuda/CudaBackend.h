// Runs commands on a GPU.

#ifndef TE_RUNTIME_CUDA_CUDABACKEND_H
#define TE_RUNTIME_CUDA_CUDABACKEND_H

#include "runtime/cuda/Kernels.h"
#include "runtime/cuda/LibraryPlans.h"
#include "runtime/cuda/Peers.h"
#include "runtime/cuda/Replays.h"
#include "runtime/cuda/RunScope.h"
#include "runtime/cuda/Streams.h"

#include <optional>

namespace te::runtime {

class CudaBackend final : public Backend {
public:
  /// Loads the kernels. `program` must outlive it.
  CudaBackend(const format::Program &program, uint32_t loadFlags);
  ~CudaBackend() override;

  void prepare(const Sizes &sizes) override;
  void beginEntry(const format::Entry &entry, const Frame &frame) override;
  void endEntry() noexcept override;
  bool replay(const format::Entry &entry, const Frame &frame) override {
    return replays.launch(entry, frame);
  }
  void abandonEntry() noexcept override { streams.join(); }
  void schedule(const format::Command &command, const Frame &frame) override;
  void execute(const format::Command &command, const Frame &frame) override;
  void launch(const format::Launch &launch, const Frame &frame) override;
  void zero(void *data, int64_t rows, int64_t rowBytes, int64_t pitchBytes,
            const Frame &frame) override;
  void copy(const RowCopy &copy, const Frame &frame) override;
  void gemm(const GemmCall &call, const Frame &frame) override;
  void attention(const format::Attention &attention, const Frame &frame) override;
  void communicate(const format::Collective &collective, const Frame &frame) override;
  int64_t getRank(uint32_t group) const override { return peers.getRank(group); }

  /// See te_program_connect.
  void connect(std::vector<std::shared_ptr<Communicator>> communicators);

  /// See te_program_fallbacks.
  const std::string &getFallbacks() const { return libraries.getFallbacks(); }

private:
  const Driver driver;
  /// Set while the members below are made, and while they are destroyed.
  std::optional<ContextScope> context;
  std::optional<RunScope> run;
  Peers peers;
  Streams streams;
  Kernels kernels;
  Replays replays;
  LibraryPlans libraries;
  /// Whether its stream lets the running command start before the previous kernel has ended.
  bool mayStartEarly = true;
  bool hasRun = false;
};

} // namespace te::runtime

#endif // TE_RUNTIME_CUDA_CUDABACKEND_H
