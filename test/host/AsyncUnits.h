// What the scheduler of threads and the asynchronous units ask of each other.

#ifndef TE_TEST_HOST_ASYNCUNITS_H
#define TE_TEST_HOST_ASYNCUNITS_H

#include <string>

namespace te::host {

/// Before each CTA.
void resetAsyncUnits();

/// Grows whenever a barrier changes. While it stands still, a warp that waits for one waits on.
unsigned long long countEvents();

unsigned getSharedBytes();

/// Ends the process with a message that names the kernel.
[[noreturn]] void fail(const std::string &message);

} // namespace te::host

#endif // TE_TEST_HOST_ASYNCUNITS_H
