// One CTA clears a small buffer.

#pragma once

#include "core/formats.cuh"

namespace te {

template <int Threads, int Words, class T>
TE_DEVICE void clear(u32, T *buffer) {
  for (int word = thread_index(); word < Words; word += Threads)
    reinterpret_cast<u32 *>(buffer)[word] = 0;
}

} // namespace te
