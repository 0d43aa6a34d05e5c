// The context in which a run is enqueued, whichever one the calling thread has.

#ifndef TE_RUNTIME_CUDA_RUNSCOPE_H
#define TE_RUNTIME_CUDA_RUNSCOPE_H

#include "runtime/cuda/Driver.h"

#include <optional>

namespace te::runtime {

/// A default stream's handle names another stream in each context, so making the program's context
/// current could take a run out of its caller's order. Under a green context of the program's, the
/// run therefore stays where it is. Under any other context of that device, the default streams of
/// the two wait for each other.
class RunScope {
public:
  RunScope(const Driver &driver, CUstream stream);
  RunScope(const RunScope &) = delete;
  RunScope &operator=(const RunScope &) = delete;
  ~RunScope();

private:
  const Driver &driver;
  CUstream stream;
  std::optional<ContextScope> context;
  /// Of the program's context, if the caller's default stream is to wait for it.
  Owned<CUevent> end;
};

} // namespace te::runtime

#endif // TE_RUNTIME_CUDA_RUNSCOPE_H
