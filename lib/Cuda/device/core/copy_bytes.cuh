// Copies a buffer of codes as it is, 16 bytes to a thread.

#pragma once

#include "core/formats.cuh"

namespace te {

template <int Threads, class T>
TE_DEVICE void copy_bytes(u32 cta, const T *input, T *output, i64 bytes) {
  using Piece = Vector<bf16>;
  const i64 piece = i64(cta) * Threads + thread_index();
  if (piece * i64(sizeof(Piece)) < bytes)
    reinterpret_cast<Piece *>(output)[piece] = reinterpret_cast<const Piece *>(input)[piece];
}

} // namespace te
