// Stops a CUDA context, so that no enqueued work can use results that are undefined.

#ifndef TE_RUNTIME_CUDA_TRAP_H
#define TE_RUNTIME_CUDA_TRAP_H

#include "runtime/cuda/Driver.h"

namespace te::runtime {

/// A kernel that faults once the host has sprung it. CUDA then runs nothing more in the context.
class Trap {
public:
  explicit Trap(const Driver &driver);

  /// Enqueues the kernel, which clears the 32-bit `word` if it does not fault. It can be captured.
  void clearUnlessSprung(void *word, CUstream stream) const;

  /// Every launch that has yet to run will fault. It also tries, for a short time, to stop the
  /// context at once: NCCL's kernels, once revoked, may pass on what they never received.
  void spring() const;

private:
  const Driver &driver;
  /// In pinned host memory.
  Owned<void *> isSprung;
  Owned<CUmodule> module;
  CUfunction function = nullptr;
  Owned<CUstream> urgentStream;
};

} // namespace te::runtime

#endif // TE_RUNTIME_CUDA_TRAP_H
