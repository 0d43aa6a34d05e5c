#include "Arena.h"

#include "te/runtime.h"

#include <cstring>
#include <functional>
#include <sanitizer/asan_interface.h>

using namespace te::host;

static constexpr std::align_val_t kAlignment{TE_ARENA_ALIGNMENT};

// All ones are a NaN in every format.
void te::host::fillWithNans(Span span) {
  if (!span.empty())
    std::memset(span.data(), 0xFF, span.size());
}

Arena::Arena(size_t size)
    : size(size), bytes(static_cast<std::byte *>(operator new(size, kAlignment)),
                        [](std::byte *memory) { operator delete(memory, kAlignment); }) {
  spoil();
}

void Arena::open(Span part) {
  if (std::less<>()(part.data(), bytes.get()) || !std::less<>()(part.data(), bytes.get() + size))
    return;
  __asan_unpoison_memory_region(part.data(), part.size());
  opened.push_back(part);
}

void Arena::closeAll() {
  for (Span part : opened)
    __asan_poison_memory_region(part.data(), part.size());
  opened.clear();
}

void Arena::spoil() {
  open(getBytes());
  fillWithNans(getBytes());
  closeAll();
}
