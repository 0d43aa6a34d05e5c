#include "runtime/cuda/Communicator.h"
#include "runtime/core/Error.h"
#include "runtime/cuda/Abandonable.h"
#include "runtime/cuda/Nccl.h"

#include <array>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <sstream>
#include <utility>

namespace te::runtime {
namespace {

static_assert(sizeof(ncclUniqueId) == TE_UNIQUE_ID_BYTES);

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds kWatchPeriod(100);

std::string describe(Communicator::Seconds time) {
  std::ostringstream text;
  text << time.count() << " s";
  return text.str();
}

Communicator::Seconds checkTimeout(Communicator::Seconds timeout) {
  constexpr double kLongest = 1e9;
  if (!(timeout.count() > 0 && timeout.count() <= kLongest))
    fail(TE_INVALID_ARGUMENT, "the time-out is ", describe(timeout),
         ", but must be positive and at most 1e9 s");
  return timeout;
}

ncclDataType_t toNcclType(format::DataType type) {
  if (type == format::DataType::F32)
    return ncclFloat32;
  return type == format::DataType::F16 ? ncclFloat16 : ncclBfloat16;
}

} // namespace

void Communicator::makeUniqueId(void *id) {
  const Nccl nccl;
  ncclUniqueId made;
  TE_CHECKED(nccl, ncclGetUniqueId, &made);
  std::memcpy(id, &made, sizeof(made));
}

Communicator::Communicator(Seconds timeout) : nccl(std::make_unique<Nccl>()), timeout(timeout) {
  const ContextScope scope(driver);
  deviceActivity = driver.allocatePinned(sizeof(uint32_t));
  *static_cast<uint32_t *>(deviceActivity.get()) = kIdle;
}

Communicator::Communicator(const void *id, int rank, int ranks, int maxBlocks, Seconds timeout)
    : Communicator(checkTimeout(timeout)) {
  ncclUniqueId uniqueId;
  std::memcpy(&uniqueId, id, sizeof(uniqueId));
  // NCCL can give up by itself only on a non-blocking communicator, each of whose later calls
  // would start a thread.
  auto joined = startAbandonable([=, nccl = *nccl, context = driver.getContext(),
                                  setContext = driver.cuCtxSetCurrent] {
    setContext(context);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 1;
    if (maxBlocks > 0)
      config.maxCTAs = maxBlocks;
    ncclComm_t made = nullptr;
    // NCCL_COMM_BLOCKING=0 in the environment overrides the configuration.
    const ncclResult_t result = nccl.ncclCommInitRankConfig(&made, ranks, uniqueId, rank, &config);
    nccl.check(nccl.await(result, made), "ncclCommInitRankConfig");
    return made;
  });
  if (joined.wait_for(timeout) == std::future_status::timeout)
    fail(TE_PEER_ERROR, "rank ", rank, " of ", ranks, ": the other ranks did not all join within ",
         describe(timeout));
  handle = joined.get();
  isOwned = true;
  startWatchdog();
}

Communicator::Communicator(ncclComm *borrowed, Seconds timeout)
    : Communicator(checkTimeout(timeout)) {
  handle = borrowed;
  int device = 0;
  TE_CHECKED(*nccl, ncclCommCuDevice, handle, &device);
  if (device != driver.getDevice())
    fail(TE_INVALID_ARGUMENT, "the communicator is on device ", device,
         ", but the current context on device ", driver.getDevice());
  startWatchdog();
}

Communicator::~Communicator() {
  watchdog = {};
  if (!isOwned)
    return;
  // Unlike ncclCommDestroy, this needs nothing of the peers, which may be gone or still at work.
  startAbandonable([handle = handle, abort = nccl->ncclCommAbort, context = driver.getContext(),
                    setContext = driver.cuCtxSetCurrent] {
    if (setContext(context) == CUDA_SUCCESS)
      abort(handle);
  }).wait_for(timeout);
}

void Communicator::startWatchdog() {
  TE_CHECKED(*nccl, ncclCommUserRank, handle, &rank);
  TE_CHECKED(*nccl, ncclCommCount, handle, &ranks);
  watchdog = std::jthread([this](const std::stop_token &stop) { watch(stop); });
}

void Communicator::watch(const std::stop_token &stop) {
  driver.cuCtxSetCurrent(driver.getContext());
  // Whatever this thread does must not disturb a capture on another.
  CUstreamCaptureMode relaxed = CU_STREAM_CAPTURE_MODE_RELAXED;
  driver.cuThreadExchangeStreamCaptureMode(&relaxed);

  std::array<std::pair<uint32_t *, Clock::time_point>, 2> activities = {
      {{static_cast<uint32_t *>(deviceActivity.get()), {}}, {&hostActivity, {}}}};
  std::mutex asleep;
  std::unique_lock lock(asleep);
  std::condition_variable_any alarm;
  while (!alarm.wait_for(lock, stop, kWatchPeriod, [&] { return stop.stop_requested(); })) {
    bool isAtWork = false;
    for (auto &[word, since] : activities) {
      uint32_t found = kBusy;
      if (std::atomic_ref(*word).compare_exchange_strong(found, kSeen))
        since = Clock::now();
      if (found == kSeen && Clock::now() - since > timeout) {
        revoke(join("no answer within ", describe(timeout)));
        return;
      }
      isAtWork |= found == kSeen;
    }
    // A peer that leaves after its last transfer has done no harm.
    ncclResult_t state = ncclSuccess;
    if (isAtWork && nccl->ncclCommGetAsyncError(handle, &state) == ncclSuccess &&
        state != ncclSuccess && state != ncclInProgress) {
      revoke(nccl->describe(state));
      return;
    }
  }
}

void Communicator::revoke(const std::string &reason) {
  failure = join("rank ", rank, " of ", ranks, " has lost a peer (", reason,
                 "); results since its last finished run are undefined");
  hasFailed = true;
  if (isLossFatal) {
    // CUDA will only say that a launch has failed.
    std::fprintf(stderr, "te_mlir: %s, so its CUDA context is being stopped\n", failure.c_str());
    trap->spring();
  }
  // A call that is merely under way gets time to end. One that is stuck needs the revocation.
  const std::unique_lock lock(calling, std::chrono::seconds(1));
  nccl->ncclCommRevoke(handle, NCCL_REVOKE_DEFAULT);
}

void Communicator::check() const {
  if (hasFailed)
    fail(TE_PEER_ERROR, failure);
}

void Communicator::makeLossFatal() {
  const std::lock_guard lock(calling);
  if (!isLossFatal)
    trap.emplace(driver);
  isLossFatal = true;
}

void Communicator::endWatch(CUstream stream) {
  static_assert(kIdle == 0);
  if (isLossFatal)
    trap->clearUnlessSprung(deviceActivity.get(), stream);
  else
    mark(kIdle, stream);
}

void Communicator::mark(Activity activity, CUstream stream) {
  TE_CHECKED(driver, cuMemsetD32Async, toDevicePointer(deviceActivity.get()), activity, 1, stream);
}

void Communicator::call(const std::function<void()> &body) {
  const std::lock_guard lock(calling);
  check();
  TE_CHECKED(*nccl, ncclGroupStart);
  try {
    body();
  } catch (...) {
    nccl->ncclGroupEnd();
    throw;
  }
  // The first transfer between two ranks connects them here.
  std::atomic_ref(hostActivity).store(kBusy);
  const ncclResult_t result = nccl->await(nccl->ncclGroupEnd(), handle, hasFailed);
  std::atomic_ref(hostActivity).store(kIdle);
  check();
  nccl->check(result, "ncclGroupEnd");
}

std::vector<uint64_t> Communicator::share(uint64_t value) {
  std::vector<uint64_t> values(ranks);
  const size_t bytes = std::span(values).size_bytes();
  const Owned<CUstream> stream = driver.createStream();
  const Owned<void *> memory = driver.allocate(bytes);
  uint64_t *own = static_cast<uint64_t *>(memory.get()) + rank;
  TE_CHECKED(driver, cuMemcpyHtoDAsync, toDevicePointer(own), &value, sizeof(value), stream.get());
  call([&] {
    TE_CHECKED(*nccl, ncclAllGather, own, memory.get(), 1, ncclUint64, handle, stream.get());
  });
  std::atomic_ref(hostActivity).store(kBusy);
  const CUresult result = driver.cuStreamSynchronize(stream.get());
  std::atomic_ref(hostActivity).store(kIdle);
  check();
  driver.check(result, "cuStreamSynchronize");
  TE_CHECKED(driver, cuMemcpyDtoHAsync, values.data(), toDevicePointer(memory.get()), bytes,
             stream.get());
  TE_CHECKED(driver, cuStreamSynchronize, stream.get());
  return values;
}

std::vector<int32_t> Communicator::readCounts(const format::Collective &collective,
                                              const Frame &frame) {
  if (!collective.sent_rows())
    return {};
  auto *stream = static_cast<CUstream>(frame.stream);
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  TE_CHECKED(driver, cuStreamIsCapturing, stream, &status);
  // A graph's transfers must have room for any counts. NCCL has all ranks capture a call, or none.
  if (status != CU_STREAM_CAPTURE_STATUS_NONE)
    return {};

  // The entry is being watched, so a lost peer ends this wait.
  const CUresult result = driver.cuStreamSynchronize(stream);
  check();
  driver.check(result, "cuStreamSynchronize");
  const size_t each = size_t{collective.counts_per_rank()} * ranks;
  std::vector<int32_t> counts(2 * each);
  int32_t *target = counts.data();
  for (const format::Address *source : {collective.sent_rows(), collective.received_rows()})
    TE_CHECKED(driver, cuMemcpyDtoHAsync, std::exchange(target, target + each),
               toDevicePointer(frame.resolve(source)), each * sizeof(int32_t), stream);
  TE_CHECKED(driver, cuStreamSynchronize, stream);
  return counts;
}

void Communicator::exchangeUsedRows(const format::Transfer &transfer,
                                    std::span<const int32_t> counts, const Frame &frame) {
  auto *stream = static_cast<CUstream>(frame.stream);
  const auto *source = static_cast<const std::byte *>(frame.resolve(transfer.source()));
  auto *target = static_cast<std::byte *>(frame.resolve(transfer.target()));
  const size_t each = counts.size() / 2 / ranks;
  auto countBytes = [&](size_t list) {
    return format::countUsedBytes(transfer, counts.subspan(list * each, each));
  };
  for (int peer = 0; peer < ranks; ++peer) {
    const int64_t chunk = peer * transfer.bytes();
    if (const int64_t bytes = countBytes(peer))
      TE_CHECKED(*nccl, ncclSend, source + chunk, bytes, ncclUint8, peer, handle, stream);
    if (const int64_t bytes = countBytes(ranks + peer))
      TE_CHECKED(*nccl, ncclRecv, target + chunk, bytes, ncclUint8, peer, handle, stream);
  }
}

void Communicator::enqueue(const format::Collective &collective, const Frame &frame) {
  auto *stream = static_cast<CUstream>(frame.stream);
  const std::vector<int32_t> counts = readCounts(collective, frame);
  auto add = [&](const format::Transfer &transfer) {
    const void *source = frame.resolve(transfer.source());
    void *target = frame.resolve(transfer.target());
    const int64_t bytes = transfer.bytes(), count = bytes / format::getBytes(transfer.type(), 1);
    const ncclDataType_t type = toNcclType(transfer.type());
    const int shift = static_cast<int>(transfer.shift());
    switch (collective.pattern()) {
    case format::Pattern::AllGather:
      TE_CHECKED(*nccl, ncclAllGather, source, target, bytes, ncclUint8, handle, stream);
      break;
    case format::Pattern::ReduceScatter:
      TE_CHECKED(*nccl, ncclReduceScatter, source, target, count, type, ncclSum, handle, stream);
      break;
    case format::Pattern::AllReduceSum:
      TE_CHECKED(*nccl, ncclAllReduce, source, target, count, type, ncclSum, handle, stream);
      break;
    case format::Pattern::AllReduceMax:
      TE_CHECKED(*nccl, ncclAllReduce, source, target, count, type, ncclMax, handle, stream);
      break;
    case format::Pattern::AllToAll:
      if (!counts.empty())
        exchangeUsedRows(transfer, counts, frame);
      else
        TE_CHECKED(*nccl, ncclAlltoAll, source, target, bytes, ncclUint8, handle, stream);
      break;
    case format::Pattern::Exchange:
      TE_CHECKED(*nccl, ncclSend, source, bytes, ncclUint8, (rank + ranks - shift) % ranks, handle,
                 stream);
      TE_CHECKED(*nccl, ncclRecv, target, bytes, ncclUint8, (rank + shift) % ranks, handle, stream);
      break;
    }
  };
  call([&] {
    for (const format::Transfer *transfer : *collective.transfers())
      add(*transfer);
  });
}

} // namespace te::runtime
