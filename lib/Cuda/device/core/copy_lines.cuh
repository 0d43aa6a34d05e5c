// Copies bytes between two arrays of `Chunks` by `Lines` lines, whose strides may differ.

#pragma once

#include "core/formats.cuh"

namespace te {

template <int Bytes>
struct alignas(Bytes) CopyUnit {
  u8 bytes[Bytes];
};

// Each thread moves `Bytes`, in which `Length`, the steps and the pitches are counted.
template <int Threads, int Bytes, i64 Chunks, i64 Lines, i64 Length, i64 InputStep, i64 InputPitch,
          i64 OutputStep, i64 OutputPitch, class T>
TE_DEVICE void copy_lines(u32 cta, const T *input, T *output) {
  const i64 unit = i64(cta) * Threads + thread_index();
  if (unit >= Chunks * Lines * Length)
    return;
  const i64 chunk = unit / (Lines * Length), line = unit / Length % Lines, place = unit % Length;
  reinterpret_cast<CopyUnit<Bytes> *>(output)[chunk * OutputStep + line * OutputPitch + place] =
      reinterpret_cast<const CopyUnit<Bytes> *>(
          input)[chunk * InputStep + line * InputPitch + place];
}

} // namespace te
