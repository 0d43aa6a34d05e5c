// A program's own kernels, loaded on a GPU.

#ifndef TE_RUNTIME_CUDA_KERNELS_H
#define TE_RUNTIME_CUDA_KERNELS_H

#include "runtime/core/Executor.h"
#include "runtime/cuda/Driver.h"

namespace te::runtime {

class Kernels {
public:
  /// Into the current context. Fails unless the program's target runs on its device.
  Kernels(const Driver &driver, const format::Program &program);

  /// Allocates nothing. `mayStartEarly` lets it start before the previous kernel has ended.
  void launch(const format::Launch &launch, const Frame &frame, bool mayStartEarly);
  /// The parameters that it points to last until the next call.
  CUDA_KERNEL_NODE_PARAMS_v3 bind(const format::Launch &launch, const Frame &frame);

  /// From Hopper on, each kernel waits by itself for the one before it.
  const bool canStartEarly;

private:
  void checkTarget() const;
  void load(const format::Kernel &kernel);
  void reserve(const format::Launch &launch);

  const Driver &driver;
  const format::Program &program;
  const int multiprocessors;
  std::vector<Owned<CUmodule>> modules;
  std::vector<CUfunction> functions;
  /// Room for the launch with the most parameters.
  std::vector<void *> pointers;
  std::vector<const void *> parameters;
  std::vector<CUtensorMap> tensorMaps;
};

} // namespace te::runtime

#endif // TE_RUNTIME_CUDA_KERNELS_H
