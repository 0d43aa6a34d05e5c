// What glibc gained after 2.28, as far as MLIR's archives, libstdc++ and our objects use it.
// TeManylinux.cmake links it into each binary, and none exports it.

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <pthread.h>
#include <unistd.h>

namespace {

using std::chrono::nanoseconds;
using std::chrono::seconds;

nanoseconds toDuration(const timespec &time) {
  return seconds(time.tv_sec) + nanoseconds(time.tv_nsec);
}

nanoseconds read(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return toDuration(now);
}

/// The older calls take a time of day, which may be set forward while they wait.
template <class Wait>
int waitUntil(clockid_t clock, const timespec &deadline, Wait wait) {
  const nanoseconds left = toDuration(deadline) - read(clock);
  // A day at a time keeps the sum from overflowing.
  const nanoseconds end =
      read(CLOCK_REALTIME) + std::clamp<nanoseconds>(left, seconds(0), std::chrono::days(1));
  const int status = wait(timespec{end / seconds(1), (end % seconds(1)).count()});
  return status == ETIMEDOUT && read(clock) < toDuration(deadline) ? EAGAIN : status;
}

} // namespace

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier): these are glibc's
// names.
extern "C" {

/// Zero is always safe: it makes reference counts atomic.
char __libc_single_threaded = 0;

uint32_t arc4random() noexcept {
  uint32_t value = 0;
  if (getentropy(&value, sizeof(value)) != 0)
    std::abort();
  return value;
}

int pthread_cond_clockwait(pthread_cond_t *condition, pthread_mutex_t *mutex, clockid_t clock,
                           const timespec *deadline) {
  const int status = waitUntil(clock, *deadline, [&](const timespec &end) {
    return pthread_cond_timedwait(condition, mutex, &end);
  });
  // Callers expect spurious wake-ups, whereas waiting again could miss a signal.
  return status == EAGAIN ? 0 : status;
}

int pthread_mutex_clocklock(pthread_mutex_t *mutex, clockid_t clock,
                            const timespec *deadline) noexcept {
  int status = 0;
  do
    status = waitUntil(clock, *deadline,
                       [&](const timespec &end) { return pthread_mutex_timedlock(mutex, &end); });
  while (status == EAGAIN);
  return status;
}
}
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier)
