#include "te/Interpreter/Parallel.h"

#include "llvm/Support/ThreadPool.h"

#include <atomic>
#include <memory>
#include <pthread.h>

namespace mlir::te::interpreter {
namespace {

/// Never destroyed. A forked child has none of its threads, and so starts a pool of its own, which
/// the one behind llvm::parallelFor cannot do.
std::atomic<llvm::DefaultThreadPool *> pool = nullptr;

llvm::DefaultThreadPool &getPool() {
  [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, [] { pool = nullptr; });
  llvm::DefaultThreadPool *known = pool;
  if (known)
    return *known;
  auto made = std::make_unique<llvm::DefaultThreadPool>();
  return pool.compare_exchange_strong(known, made.get()) ? *made.release() : *known;
}

} // namespace

void runTasks(int64_t count, llvm::function_ref<void(int64_t)> task) {
  std::atomic<int64_t> next = 0;
  auto work = [&] {
    for (int64_t index = next++; index < count; index = next++)
      task(index);
  };
  llvm::DefaultThreadPool &threads = getPool();
  llvm::ThreadPoolTaskGroup group(threads);
  for (int64_t left = std::min<int64_t>(count, threads.getMaxConcurrency()); left > 0; --left)
    group.async(work);
  group.wait();
}

} // namespace mlir::te::interpreter
