// What cuBLASLt and cuDNN have prepared for a program, at each of its recent choices of sizes.

#ifndef TE_RUNTIME_CUDA_LIBRARYPLANS_H
#define TE_RUNTIME_CUDA_LIBRARYPLANS_H

#include "runtime/cuda/Attention.h"
#include "runtime/cuda/Gemm.h"

#include <list>
#include <map>

namespace te::runtime {

class LibraryPlans {
public:
  /// A library is opened when a command first needs it.
  LibraryPlans(const Driver &driver, const format::Program &program)
      : driver(driver), program(program) {}

  /// The other methods speak of these sizes. The first are the bounds. A failure changes nothing.
  void select(const Sizes &sizes);

  GemmPlan &getGemm(const GemmCall &call);
  /// Null if it is empty, or cuDNN refused it.
  const AttentionPlan *findAttention(const format::Attention &attention) const;
  /// An attention plan owns the kernels that it has just put on `stream`.
  void keepUntilDone(CUstream stream);

  bool mayRunSideBySide() const { return !cublas || cublas->mayRunSideBySide(); }

  /// See te_program_fallbacks.
  const std::string &getFallbacks() const { return cache.front().fallbacks; }

private:
  /// The plans of all entries for one choice of sizes.
  struct Specialization {
    std::vector<int64_t> dimensions;
    /// By the command and the first row of each call.
    std::map<std::pair<const format::Gemm *, int64_t>, GemmPlan> gemms;
    std::map<const format::Attention *, std::unique_ptr<AttentionPlan>> attentions;
    std::string fallbacks;
    /// Never evicted: the bounds, and sizes whose cuDNN kernels a CUDA graph may refer to.
    bool pinned = false;
    /// After the last of its cuDNN kernels on each stream.
    std::map<CUstream, Owned<CUevent>> lastUses;
  };

  void planGemms(Specialization &plans, const Sizes &sizes, bool atBounds);
  void planAttention(Specialization &plans, const Sizes &sizes);
  void evict();

  const Driver &driver;
  const format::Program &program;
  std::optional<Cublas> cublas;
  std::optional<Cudnn> cudnn;
  /// From the most recently used on.
  std::list<Specialization> cache;
};

} // namespace te::runtime

#endif // TE_RUNTIME_CUDA_LIBRARYPLANS_H
