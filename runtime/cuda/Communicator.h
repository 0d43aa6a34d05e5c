// A group of ranks over NCCL, with a thread that ends its transfers when a peer is lost.

#ifndef TE_RUNTIME_CUDA_COMMUNICATOR_H
#define TE_RUNTIME_CUDA_COMMUNICATOR_H

#include "runtime/core/Executor.h"
#include "runtime/cuda/Trap.h"

#include <atomic>
#include <chrono>
#include <mutex>
#include <optional>
#include <thread>

struct ncclComm;

namespace te::runtime {

class Nccl;

class Communicator {
public:
  using Seconds = std::chrono::duration<double>;

  /// Both have TE_UNIQUE_ID_BYTES.
  static void makeUniqueId(void *id);
  Communicator(const void *id, int rank, int ranks, int maxBlocks, Seconds timeout);
  /// The caller keeps `borrowed`.
  Communicator(ncclComm *borrowed, Seconds timeout);
  ~Communicator();

  int getRank() const { return rank; }
  int getRanks() const { return ranks; }
  CUcontext getContext() const { return driver.getContext(); }

  /// Throws, from the moment that a peer is lost.
  void check() const;

  /// See te_communicator_make_loss_fatal.
  void makeLossFatal();

  /// The `value` of each rank. Waits for them.
  std::vector<uint64_t> share(uint64_t value);

  /// What a stream runs between these two must end within the time-out. They can be captured.
  void beginWatch(CUstream stream) { mark(kBusy, stream); }
  void endWatch(CUstream stream);

  void enqueue(const format::Collective &collective, const Frame &frame);

private:
  /// The watchdog turns busy into seen, so work that stays seen is the same work.
  enum Activity : uint8_t { kIdle, kBusy, kSeen };

  explicit Communicator(Seconds timeout);
  void startWatchdog();
  void watch(const std::stop_token &stop);
  void revoke(const std::string &reason);
  void mark(Activity activity, CUstream stream);
  /// Makes the calls of `body` as one group, under the watchdog's eye.
  void call(const std::function<void()> &body);

  /// Waits for the counts of the rows that it sends, followed by those that it receives. Empty if
  /// whole chunks travel.
  std::vector<int32_t> readCounts(const format::Collective &collective, const Frame &frame);
  void exchangeUsedRows(const format::Transfer &transfer, std::span<const int32_t> counts,
                        const Frame &frame);

  const Driver driver;
  const std::unique_ptr<const Nccl> nccl;
  const Seconds timeout;
  ncclComm *handle = nullptr;
  bool isOwned = false;
  int rank = 0;
  int ranks = 0;
  /// Activities: in pinned host memory that the device writes, and of a thread inside NCCL.
  Owned<void *> deviceActivity;
  uint32_t hostActivity = kIdle;
  /// Held while a thread is inside NCCL.
  std::timed_mutex calling;
  /// Written once, before `hasFailed` is set.
  std::string failure;
  std::atomic<bool> hasFailed = false;
  /// Made once, before `isLossFatal` is set.
  std::optional<Trap> trap;
  std::atomic<bool> isLossFatal = false;
  std::jthread watchdog;
};

} // namespace te::runtime

#endif // TE_RUNTIME_CUDA_COMMUNICATOR_H
