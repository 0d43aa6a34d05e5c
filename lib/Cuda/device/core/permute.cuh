// te.transpose: each thread fetches one element of the result, or a vector where rows move whole.

#pragma once

#include "core/formats.cuh"

namespace te {

// The input has the given sizes, and its rows are `Pitch` elements apart, or dense if that is 0.
template <int Threads, int Width, i64 Offset, i64 Pitch, class Permutation, class T, class... Sizes>
TE_DEVICE void permute(u32 cta, const T *input, T *output, Sizes... input_sizes) {
  constexpr int kRank = sizeof...(Sizes);
  const i64 sizes[kRank] = {input_sizes...};
  const i64 target = (i64(cta) * Threads + thread_index()) * Width;
  if (target >= (input_sizes * ...))
    return;

  i64 rest = target, source = Offset;
  TE_UNROLL
  for (int axis = kRank - 1; axis >= 0; --axis) {
    // Picked by comparison, since a variable index would move `sizes` out of registers.
    i64 size = 1, stride = 1;
    TE_UNROLL
    for (int other = 0; other < kRank; ++other) {
      if (other == Permutation::at(axis))
        size = sizes[other];
      else if (other > Permutation::at(axis))
        stride *= other == kRank - 1 && Pitch != 0 ? Pitch : sizes[other];
    }
    source += rest % size * stride;
    rest /= size;
  }
  if constexpr (Width == 1)
    output[target] = input[source];
  else
    *reinterpret_cast<Vector<T> *>(output + target) =
        *reinterpret_cast<const Vector<T> *>(input + source);
}

} // namespace te
