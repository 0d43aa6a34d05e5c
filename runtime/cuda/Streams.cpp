#include "runtime/cuda/Streams.h"

#include <utility>

namespace te::runtime {

Streams::Streams(const Driver &driver, const format::Program &program) : driver(driver), lanes(1) {
  for (const format::Entry *entry : *program.entries()) {
    for (const format::Command *command : *entry->commands()) {
      while (lanes.size() <= command->stream()) {
        Owned<CUstream> owner = driver.createStream(lanes.size() == format::kCommunicationStream);
        CUstream stream = owner.get();
        lanes.push_back({std::move(owner), stream});
      }
      const format::Signal *signal = command->action_as_Signal();
      while (signal && events.size() <= signal->event())
        events.push_back(driver.createEvent(CU_EVENT_DISABLE_TIMING));
    }
  }
}

void Streams::begin(void *caller, bool allowsSideStreams) {
  lanes.front().stream = static_cast<CUstream>(caller);
  for (Lane &lane : lanes)
    lane.isUsed = false;
  CUgreenCtx green = nullptr;
  if (lanes.size() > 1)
    TE_CHECKED(driver, cuStreamGetGreenCtx, get(0), &green);
  openLanes = allowsSideStreams ? lanes.size() : format::kCommunicationStream + 1;
  if (green)
    openLanes = 1;
}

void Streams::join() noexcept {
  for (const Lane &lane : std::span(lanes).subspan(1))
    if (lane.isUsed && driver.cuEventRecord(events.front().get(), lane.stream) == CUDA_SUCCESS)
      driver.cuStreamWaitEvent(get(0), events.front().get(), 0);
}

void Streams::signal(uint32_t stream, uint32_t event) {
  TE_CHECKED(driver, cuEventRecord, events[event].get(), get(stream));
}

void Streams::wait(uint32_t stream, uint32_t event) {
  TE_CHECKED(driver, cuStreamWaitEvent, get(stream), events[event].get(), 0);
  Lane &lane = lanes[toLane(stream)];
  lane.isUsed = lane.blocksEarlyStart = true;
}

bool Streams::admitEarly(uint32_t stream, bool sparesMultiprocessors) {
  return !std::exchange(lanes[toLane(stream)].blocksEarlyStart, sparesMultiprocessors) &&
         !sparesMultiprocessors;
}

} // namespace te::runtime
