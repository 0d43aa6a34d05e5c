// How a harness reports a broken promise.

#ifndef TE_TEST_FUZZ_REQUIRE_H
#define TE_TEST_FUZZ_REQUIRE_H

#include <cstdio>
#include <cstdlib>

namespace te::test {

/// Unlike an assertion, it holds in every build type. libFuzzer keeps the input that aborts.
inline void require(bool holds, const char *promise) {
  if (holds)
    return;
  std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

} // namespace te::test

#endif // TE_TEST_FUZZ_REQUIRE_H
