// Runs what the executors of all ranks have enqueued.

#ifndef TE_TEST_HOST_QUEUES_H
#define TE_TEST_HOST_QUEUES_H

#include "SimulatedDevice.h"

namespace te::host {

/// The devices take each command in turn. One on a side stream runs as late as the events allow,
/// so that a missing wait, or memory that is reused too soon, spoils the results.
void drainQueues(const format::Program &program, std::span<SimulatedDevice *const> devices);

} // namespace te::host

#endif // TE_TEST_HOST_QUEUES_H
