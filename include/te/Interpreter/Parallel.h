// Loops on all cores.

#ifndef TE_INTERPRETER_PARALLEL_H
#define TE_INTERPRETER_PARALLEL_H

#include "llvm/ADT/STLFunctionalExtras.h"

#include <algorithm>
#include <cstdint>

namespace mlir::te::interpreter {

/// Calls `task(index)` for each index in [0, count) on a pool of threads, and waits for them.
void runTasks(int64_t count, llvm::function_ref<void(int64_t)> task);

/// Calls `body(begin, end)` on ranges that cover [0, count). `cost` is roughly the number of
/// elements that one index stands for; little work stays on the calling thread.
inline void forEachRange(int64_t count, int64_t cost,
                         llvm::function_ref<void(int64_t, int64_t)> body) {
  constexpr int64_t kTaskCost = 1 << 16;
  int64_t grain = std::max<int64_t>(1, kTaskCost / std::max<int64_t>(1, cost));
  int64_t tasks = (count + grain - 1) / grain;
  auto runTask = [&](int64_t task) {
    int64_t begin = task * grain;
    body(begin, std::min(count, begin + grain));
  };
  if (tasks == 1)
    runTask(0);
  else if (tasks > 1)
    runTasks(tasks, runTask);
}

/// Calls `body(index)` for each index in [0, count), in any order.
template <class Body>
void forEachIndex(int64_t count, int64_t cost, Body body) {
  forEachRange(count, cost, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index)
      body(index);
  });
}

} // namespace mlir::te::interpreter

#endif // TE_INTERPRETER_PARALLEL_H
