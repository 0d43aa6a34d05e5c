// Runs commands on a GPU.

#ifndef TE_RUNTIME_CUDA_CUDABACKEND_H
#define TE_RUNTIME_CUDA_CUDABACKEND_H

#include "runtime/cuda/Attention.h"
#include "runtime/cuda/Gemm.h"
#include "runtime/cuda/Peers.h"
#include "runtime/cuda/Streams.h"

#include <list>
#include <map>
#include <optional>
#include <unordered_map>

namespace te::runtime {

class CudaBackend final : public Backend {
public:
  /// Loads the kernels, and the libraries that `program` needs. `program` must outlive it.
  CudaBackend(const format::Program &program, bool alone);
  ~CudaBackend() override;

  void prepare(const Sizes &sizes) override;
  void beginEntry(const format::Entry &entry, const Frame &frame) override;
  void endEntry() noexcept override;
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
  const std::string &getFallbacks() const { return cache.front().fallbacks; }

private:
  /// The library plans of all entries for one choice of sizes. Empty commands have none, nor has
  /// attention that cuDNN refused.
  struct Specialization {
    std::vector<int64_t> dimensions;
    /// By the command and the first row of each call.
    std::map<std::pair<const format::Gemm *, int64_t>, GemmPlan> gemms;
    std::unordered_map<const format::Attention *, std::unique_ptr<AttentionPlan>> attentions;
    std::string fallbacks;
    /// Never evicted: the bounds, and sizes whose cuDNN kernels a CUDA graph may refer to.
    bool pinned = false;
  };

  void checkTarget() const;
  void loadKernel(const format::Kernel &kernel);
  void planGemms(Specialization &plans, const Sizes &sizes, bool atBounds);
  void planAttention(Specialization &plans, const Sizes &sizes);

  const format::Program &program;
  const Driver driver;
  /// Set during a run, and while the members below are destroyed.
  std::optional<ContextScope> context;
  Peers peers;
  Streams streams;
  std::vector<Owned<CUmodule>> modules;
  std::vector<CUfunction> functions;
  std::optional<Cublas> cublas;
  std::optional<Cudnn> cudnn;
  /// The current sizes come first, then the others from the most recently used on.
  std::list<Specialization> cache;
  /// Room for the launch with the most parameters.
  std::vector<void *> pointers;
  std::vector<const void *> parameters;
  std::vector<CUtensorMap> tensorMaps;
  int multiprocessors = 0;
  /// Before the previous kernel has ended, which from Hopper on each kernel waits for by itself.
  bool launchesEarly = false;
  /// Whether its stream lets the running command do so.
  bool mayStartEarly = true;
};

} // namespace te::runtime

#endif // TE_RUNTIME_CUDA_CUDABACKEND_H
