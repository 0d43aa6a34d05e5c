// The streams that a program has beside its caller's, and the events between them.

#ifndef TE_RUNTIME_CUDA_STREAMS_H
#define TE_RUNTIME_CUDA_STREAMS_H

#include "runtime/cuda/Driver.h"
#include "runtime/format/Format.h"

namespace te::runtime {

class Streams {
public:
  /// Makes as many of each as the program's entries name, in the current context.
  Streams(const Driver &driver, const format::Program &program);

  /// Stream 0 is `caller` until the next call. It also stands in for the side streams unless
  /// `allowsSideStreams`, and for all others if it is a green context's, whose share of the device
  /// they would not keep to. The commands' order is right on one stream too.
  void begin(void *caller, bool allowsSideStreams);
  /// After an error: makes the caller's stream wait for all that this run has used.
  void join() noexcept;

  CUstream get(uint32_t stream) const { return lanes[toLane(stream)].stream; }
  void signal(uint32_t stream, uint32_t event);
  void wait(uint32_t stream, uint32_t event);

  /// Notes a command, and says whether it may start before the one before it has ended. It may not
  /// after a wait, where a graph would extend that liberty to the other stream's kernel, nor where
  /// its waiting blocks would take the multiprocessors that are left free for NCCL.
  bool admitEarly(uint32_t stream, bool sparesMultiprocessors);

private:
  struct Lane {
    Owned<CUstream> owner;
    CUstream stream = nullptr;
    bool blocksEarlyStart = false;
    bool isUsed = false;
  };

  uint32_t toLane(uint32_t stream) const { return stream < openLanes ? stream : 0; }

  const Driver &driver;
  std::vector<Lane> lanes;
  size_t openLanes = 1;
  std::vector<Owned<CUevent>> events;
};

} // namespace te::runtime

#endif // TE_RUNTIME_CUDA_STREAMS_H
