// Defaults of AddressSanitizer for every program that runs kernels.

#include <sanitizer/asan_interface.h>

// Fake stacks do not follow fibers, and only kernels are under test, which allocate nothing. Its
// own exit status sets a finding apart from an error that a program reports.
extern "C" [[gnu::visibility("default")]] const char *__asan_default_options() {
  return "detect_stack_use_after_return=0:detect_leaks=0:malloc_context_size=0:"
         "quarantine_size_mb=4:exitcode=70";
}
