// The standard library's timed waits, which here call those of cmake/NewerGlibc.cpp.

#include <gtest/gtest.h>

#include <condition_variable>
#include <future>
#include <mutex>

namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

TEST(NewerGlibc, AConditionWaitsUntilItsDeadlineOrASignal) {
  std::mutex mutex;
  std::condition_variable condition;
  std::unique_lock lock(mutex);
  bool isSet = false;
  int checks = 0;
  const auto check = [&] {
    ++checks;
    return isSet;
  };
  EXPECT_FALSE(condition.wait_for(lock, 50ms, check));
  // A deadline on the wrong clock would make it spin.
  EXPECT_LT(checks, 10);

  const auto setter = std::async(std::launch::async, [&] {
    const std::scoped_lock held(mutex);
    isSet = true;
    condition.notify_one();
  });
  EXPECT_TRUE(condition.wait_until(lock, Clock::time_point::max(), check));
  lock.unlock();
  setter.wait();
}

TEST(NewerGlibc, ALockWaitsUntilItsDeadlineOrItsRelease) {
  std::timed_mutex mutex;
  const auto tryUntil = [&](Clock::time_point deadline) {
    return std::async(std::launch::async,
                      [&, deadline] { return std::unique_lock(mutex, deadline).owns_lock(); });
  };
  mutex.lock();
  const auto deadline = Clock::now() + 50ms;
  auto patient = tryUntil(Clock::time_point::max());
  EXPECT_FALSE(tryUntil(deadline).get());
  EXPECT_GE(Clock::now(), deadline);
  EXPECT_FALSE(tryUntil(deadline).get());
  mutex.unlock();
  EXPECT_TRUE(patient.get());
}

} // namespace
