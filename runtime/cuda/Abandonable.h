// Calls of CUDA and NCCL that may never return.

#ifndef TE_RUNTIME_CUDA_ABANDONABLE_H
#define TE_RUNTIME_CUDA_ABANDONABLE_H

#include <future>
#include <thread>

namespace te::runtime {

/// Runs `work` on a thread that is left behind if its caller stops waiting for the result.
template <typename Work>
auto startAbandonable(Work work) {
  std::packaged_task<decltype(work())()> task(std::move(work));
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  return result;
}

} // namespace te::runtime

#endif // TE_RUNTIME_CUDA_ABANDONABLE_H
