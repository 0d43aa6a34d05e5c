// Writes fragments to device memory.

#pragma once

#include "tile/tile.cuh"

namespace te {

// In bytes.
constexpr int kPadding = 16;

// The addressing of te_kernel.store.
template <i64 Offset, i64 Pitch, bool Padded = false>
struct Destination {
  static constexpr i64 kOffset = Offset;
  static constexpr i64 kPitch = Pitch;
  static constexpr bool kPadded = Padded;
};

// Writes zeros from element `first` up to the next multiple of kPadding.
template <class T>
TE_DEVICE void pad(T *buffer, i64 first) {
  TE_NO_UNROLL
  for (i64 byte = locate(buffer, first) - buffer; byte % kPadding != 0; ++byte)
    buffer[byte] = T{};
}

// One vector of `value`, with zeros in the columns that the matrix lacks.
template <class T, class Tile, class Value>
TE_DEVICE Vector<T> narrow_inside(const Tile &tile, const Value &value, int row, int vector) {
  float elements[kVector];
  TE_UNROLL
  for (int element = 0; element < kVector; ++element) {
    bool is_inside = Tile::kWholeVectors || tile.has_column(vector, element);
    elements[element] = is_inside ? value.at(row, vector * kVector + element) : 0.0f;
  }
  return Vector<T>::narrowed(elements);
}

// A vector of 32 bytes takes two stores. Two lanes trade halves, so that each store fills whole
// sectors, which L2 takes in twice as fast. They agree on `exists`.
template <class T>
TE_DEVICE void store_with_neighbour(bool exists, T *target, const Vector<T> &own) {
  const bool is_odd = thread_index() % 2;
  u32 first[4], second[4];
  TE_UNROLL
  for (int word = 0; word < 4; ++word) {
    const u32 low = own.words[word], high = own.words[4 + word];
    const u32 traded = to_bits(shuffle_xor(from_bits(is_odd ? low : high), 1));
    first[word] = is_odd ? traded : low;
    second[word] = is_odd ? high : traded;
  }
  u32 *start = reinterpret_cast<u32 *>(target) - 4 * is_odd;
  store_if<4>(exists, start, first);
  store_if<4>(exists, start + 8, second);
}

template <class Layout, class Tile, class T, class Value>
TE_DEVICE void store(const Tile &tile, int step, T *buffer, const Value &value) {
  // Padding has room for the rest of a last vector.
  constexpr bool kByVector = (Layout::kOffset | Layout::kPitch) % kVector == 0 &&
                             (Layout::kPadded ? Tile::kAlignedVectors : Tile::kWholeVectors);
  constexpr bool kByPairs = kByVector && sizeof(T) == 4 && Tile::kThreadsPerRow % 2 == 0 &&
                            (Tile::kColumns | Tile::kSegmentColumns) % (2 * kVector) == 0;
  static_assert(kByVector || kBitsOf<T> >= 8, "half bytes cannot be stored one by one");
  i64 first_row = Layout::kOffset + (tile.first_row + tile.row(step, 0)) * Layout::kPitch;
  T *start = locate(buffer, first_row + tile.first_column + tile.column(0));
  TE_UNROLL
  for (int row = 0; row < Tile::kRowsPerThread; ++row) {
    TE_UNROLL
    for (int vector = 0; vector < Tile::kVectors; ++vector) {
      T *target = locate(start, distance<Tile>(row, vector, Layout::kPitch));
      Vector<T> narrowed = narrow_inside<T>(tile, value, row, vector);
      if constexpr (kByPairs) {
        store_with_neighbour(tile.has_row(step, row) && tile.has_column(vector, 0), target,
                             narrowed);
      } else if constexpr (kByVector) {
        constexpr int kWords = sizeof(narrowed) / 4, kAtOnce = kLeast<kWords, 4>;
        TE_UNROLL
        for (int word = 0; word < kWords; word += kAtOnce)
          store_if<kAtOnce>(tile.has_row(step, row) && tile.has_column(vector, 0),
                            reinterpret_cast<u32 *>(target) + word, narrowed.words + word);
      } else {
        TE_UNROLL
        for (int element = 0; element < kVector; ++element)
          if (tile.has_row(step, row) && tile.has_column(vector, element))
            target[element] = narrowed.element(element);
      }
    }
  }

  if (Layout::kPadded && tile.end_of_row() != 0) {
    i64 end = kByVector ? (tile.end_of_row() + kVector - 1) & -kVector : tile.end_of_row();
    if ((Layout::kOffset + end) % (kPadding * 8 / kBitsOf<T>) == 0)
      return;
    TE_NO_UNROLL
    for (int row = 0; row < Tile::kRowsPerThread && tile.has_row(step, row); ++row)
      pad(buffer, first_row + distance<Tile>(row, 0, Layout::kPitch) + end);
  }
}

// Writes zeros from the last row to the end of the tile.
template <class Layout, class Tile, class T>
TE_DEVICE void fill_tile(const Tile &tile, T *buffer) {
  constexpr bool kByVector =
      (Layout::kOffset | Layout::kPitch) % kVector == 0 && Tile::kAlignedVectors;
  if (!tile.has_group())
    return;
  TE_NO_UNROLL
  for (int row = tile.height + tile.team; row < Tile::kTileRows; row += Tile::kRowTeams) {
    i64 first = Layout::kOffset + (tile.first_row + row) * Layout::kPitch;
    TE_UNROLL
    for (int vector = 0; vector < Tile::kVectors; ++vector) {
      T *target = buffer + first + tile.first_column + tile.column(vector);
      if constexpr (kByVector) {
        if (tile.has_column(vector, 0))
          *reinterpret_cast<Vector<T> *>(target) = {};
      } else {
        for (int element = 0; element < kVector && tile.has_column(vector, element); ++element)
          target[element] = T{};
      }
    }
    if (Layout::kPadded && tile.end_of_row() != 0)
      pad(buffer, first + tile.end_of_row());
  }
}

template <class Layout, class Tile, class T, class Value>
TE_DEVICE void store_per_row(const Tile &tile, int step, T *buffer, const Value &value) {
  if (tile.column_in_segment(0) != 0 || !tile.has_column(0, 0))
    return;
  T *target = buffer + Layout::kOffset + tile.first_column / Tile::kSegmentColumns + tile.segment;
  TE_UNROLL
  for (int row = 0; row < Tile::kRowsPerThread; ++row)
    if (tile.has_row(step, row))
      target[(tile.first_row + tile.row(step, row)) * Layout::kPitch] = narrow<T>(value.at(row, 0));
}

template <class Tile, class T, class Value>
TE_DEVICE void store_scalar(const Tile &tile, T *buffer, const Value &value) {
  if (tile.is_first_row_tile() && tile.first_column == 0 && thread_index() == 0)
    *buffer = narrow<T>(value.at(0, 0));
}

} // namespace te
