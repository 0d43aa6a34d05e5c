// The threads of a CTA, as fibers.

#include "AsyncUnits.h"
#include "Simulator.h"

#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <string>
#include <vector>

using namespace te::host;

namespace {

/// Unoptimized and instrumented frames are large, but only the pages that are used cost anything.
constexpr size_t kStackBytes = size_t{512} * 1024;

enum class Stop : unsigned char { Finished, Barrier, Shuffle, Poll };

struct Thread {
  /// The thread while it is stopped, and the scheduler while it runs.
  boost::context::fiber other;
  Stop stop = Stop::Finished;
  Site site;
  unsigned offered = 0;
  /// Of asynchronous copies. The last is still open.
  std::vector<std::vector<std::pair<Piece *, Piece>>> batches;

  void suspend(Stop reason, Site where) {
    stop = reason;
    site = where;
    other = std::move(other).resume();
  }

  bool isStoppedWith(const Thread &thread) const {
    return stop == thread.stop && site.line == thread.site.line && site.file == thread.site.file;
  }

  std::string describe() const {
    if (stop == Stop::Finished)
      return "has finished";
    return std::string("waits at the ") + (stop == Stop::Shuffle ? "shuffle" : "barrier") + " at " +
           site.file + ":" + std::to_string(site.line);
  }
};

// NOLINTNEXTLINE(bugprone-random-generator-seed): with a fixed seed, a failure repeats.
class Scheduler {
public:
  void launch(const Kernel &newKernel, Grid grid, const Argument *newArguments) {
    kernel = &newKernel;
    ctaCount = grid.ctas;
    arguments = newArguments;
    if (kernel->threads <= 0 || kernel->threads % kWarpSize != 0 ||
        kernel->threads > int(threads.size()))
      fail(std::to_string(kernel->threads) + " threads are not 1 to 32 whole warps");
    for (; started < kernel->threads; ++started)
      start(threads[started]);

    // A new allocation, so that AddressSanitizer fences exactly the declared size.
    shared = std::vector<unsigned char>(grid.sharedBytes);
    std::vector<unsigned> ctas(grid.ctas);
    std::iota(ctas.begin(), ctas.end(), 0U);
    std::ranges::shuffle(ctas, random);
    for (unsigned next : ctas) {
      cta = next;
      runCta(kernel->threads);
    }
  }

  Thread &getThread() { return threads[current]; }

  /// Stopped threads cannot be unwound, so there is no returning to the caller.
  [[noreturn]] void fail(const std::string &message) const {
    std::fprintf(stderr, "error: kernel %s: %s\n", kernel->name, message.c_str());
    std::_Exit(EXIT_FAILURE);
  }

  int current = 0;
  unsigned cta = 0, ctaCount = 0;
  std::vector<unsigned char> shared;
  /// Of the one warp that is running.
  std::array<unsigned, kWarpSize> exchanged{};

private:
  /// A fiber serves the same thread of every CTA of every launch.
  void start(Thread &thread) {
    auto serve = [this, &thread](boost::context::fiber &&scheduler) -> boost::context::fiber {
      thread.other = std::move(scheduler);
      for (;;) {
        thread.batches.assign(1, {});
        kernel->run(arguments);
        thread.suspend(Stop::Finished, {});
      }
    };
    thread.other = {std::allocator_arg, boost::context::protected_fixedsize_stack(kStackBytes),
                    serve};
  }

  void runCta(int count) {
    std::ranges::fill(shared, 0xFF);
    std::vector<int> warps(count / kWarpSize);
    std::iota(warps.begin(), warps.end(), 0);
    resetAsyncUnits();
    do {
      runWarps(warps);
      requireTogether(0, count);
    } while (threads[0].stop == Stop::Barrier);
  }

  /// Until all have finished or reached a barrier of the whole CTA.
  void runWarps(std::vector<int> warps) {
    for (bool hasPolled = false; !warps.empty(); hasPolled = true) {
      auto events = countEvents();
      std::ranges::shuffle(warps, random);
      for (int warp : warps)
        runWarp(warp * kWarpSize);
      std::erase_if(warps, [&](int warp) { return getFirst(warp).stop != Stop::Poll; });
      if (hasPolled && !warps.empty() && events == countEvents())
        fail("all warps wait; warp " + std::to_string(warps.front()) + " " +
             getFirst(warps.front()).describe());
    }
  }

  const Thread &getFirst(int warp) const { return threads[size_t(warp) * kWarpSize]; }

  /// Until its lanes finish or reach a barrier.
  void runWarp(int first) {
    do {
      int order = int(random() % kWarpSize);
      for (int turn = 0; turn < kWarpSize; ++turn) {
        current = first + (turn ^ order);
        Thread &thread = getThread();
        boost::context::fiber fiber = std::move(thread.other);
        thread.other = std::move(fiber).resume();
      }
      requireTogether(first, first + kWarpSize);
      for (int lane = 0; lane < kWarpSize; ++lane)
        exchanged[lane] = threads[first + lane].offered;
    } while (threads[first].stop == Stop::Shuffle);
  }

  void requireTogether(int begin, int end) const {
    for (int index = begin + 1; index < end; ++index)
      if (!threads[index].isStoppedWith(threads[begin]))
        fail("in CTA " + std::to_string(cta) + ", thread " + std::to_string(begin) + " " +
             threads[begin].describe() + ", but thread " + std::to_string(index) + " " +
             threads[index].describe());
  }

  const Kernel *kernel = nullptr;
  const Argument *arguments = nullptr;
  std::array<Thread, 1024> threads;
  int started = 0;
  std::minstd_rand random;
};

/// Never destroyed: that would unwind each fiber with an exception, on a stack that
/// AddressSanitizer does not know.
Scheduler &scheduler = *new Scheduler;

} // namespace

void te::host::launch(const Kernel &kernel, Grid grid, const Argument *arguments) {
  scheduler.launch(kernel, grid, arguments);
}

int te::host::getThreadIndex() { return scheduler.current; }
unsigned te::host::getCtaIndex() { return scheduler.cta; }
unsigned te::host::getCtaCount() { return scheduler.ctaCount; }
unsigned char *te::host::getSharedMemory() { return scheduler.shared.data(); }

void te::host::waitForCta(Site site) { scheduler.getThread().suspend(Stop::Barrier, site); }

void te::host::letOtherWarpsRun(Site site) { scheduler.getThread().suspend(Stop::Poll, site); }

unsigned te::host::getSharedBytes() { return scheduler.shared.size(); }
void te::host::fail(const std::string &message) { scheduler.fail(message); }

void te::host::copyLater(Piece *target, Piece value) {
  scheduler.getThread().batches.back().emplace_back(target, value);
}

void te::host::closeBatch() { scheduler.getThread().batches.emplace_back(); }

void te::host::completeBatches(int stillPending) {
  auto &batches = scheduler.getThread().batches;
  for (; std::ssize(batches) > stillPending + 1; batches.erase(batches.begin()))
    for (auto [target, value] : batches.front())
      *target = value;
}

const unsigned *te::host::exchangeInWarp(unsigned value, Site site) {
  Thread &thread = scheduler.getThread();
  thread.offered = value;
  thread.suspend(Stop::Shuffle, site);
  return scheduler.exchanged.data();
}
