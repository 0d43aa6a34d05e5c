// Writes fragments to device memory, as they are or transposed.

#pragma once

#include "tile.cuh"

namespace te {

constexpr int kPadding = 16;

// The addressing of te_kernel.store.
template <i64 Offset, i64 Pitch, bool Padded = false>
struct Destination {
  static constexpr i64 kOffset = Offset;
  static constexpr i64 kPitch = Pitch;
  static constexpr bool kPadded = Padded;
};

// Writes zeros from element `end` up to a multiple of kPadding.
template <class T>
TE_DEVICE void pad(T *buffer, i64 end) {
  TE_NO_UNROLL
  for (; end % kPadding != 0; ++end)
    buffer[end] = T{};
}

template <class Layout, class Tile, class T, class Value>
TE_DEVICE void store(const Tile &tile, int step, T *buffer, const Value &value) {
  constexpr bool kAligned =
      Tile::kWholeVectors && Layout::kOffset % kVector == 0 && Layout::kPitch % kVector == 0;
  constexpr i64 kEnd = Layout::kOffset + Tile::kColumns;
  i64 first_column = tile.first_column + tile.column(0);
  i64 first_row = tile.first_row + tile.row(step, 0);
  T *start = buffer + Layout::kOffset + first_row * Layout::kPitch + first_column;
  TE_UNROLL
  for (int row = 0; row < Tile::kRows; ++row) {
    TE_UNROLL
    for (int vector = 0; vector < Tile::kVectors; ++vector) {
      T *target = start + Tile::distance(row, vector, Layout::kPitch);
      Vector<T> narrowed = value.template narrowed<T>(row, vector);
      if (!tile.has_row(step, row))
        continue;
      if constexpr (kAligned) {
        if (tile.has_column(vector, 0))
          *reinterpret_cast<Vector<T> *>(target) = narrowed;
      } else {
        TE_UNROLL
        for (int element = 0; element < kVector; ++element)
          if (tile.has_column(vector, element))
            target[element] = narrowed.element(element);
      }
    }
    if constexpr (Layout::kPadded && kEnd % kPadding != 0)
      if (first_column == 0 && tile.has_row(step, row))
        pad(buffer, (tile.first_row + tile.row(step, row)) * Layout::kPitch + kEnd);
  }
}

template <class Tile, class T>
TE_DEVICE void store_scalar(const Tile &tile, T *buffer, const Uniform &value) {
  if (tile.first_row == 0 && tile.first_column == 0 && thread_index() == 0)
    *buffer = narrow<T>(value.at(0, 0));
}

// Gathers a band of one-byte elements in shared memory, row by row. At the end each thread turns
// patches of 16 rows by 4 columns in registers, and writes 16 bytes to each column.
template <class Tile, class Layout, class Memory, class T>
class TransposedWriter {
public:
  TE_DEVICE TransposedWriter(const Tile &tile, T *buffer) : tile(tile), buffer(buffer) {}

  template <class Value>
  TE_DEVICE void add(int step, const Value &value) {
    TE_UNROLL
    for (int row = 0; row < Tile::kRows; ++row) {
      TE_UNROLL
      for (int vector = 0; vector < Tile::kVectors; ++vector)
        *reinterpret_cast<Vector<T> *>(staged(tile.row(step, row)) + tile.slot(vector)) =
            value.template narrowed<T>(row, vector);
    }
  }

  TE_DEVICE void finish() {
    sync_block();
    // Neighbouring threads go down a column, so that their stores are contiguous.
    for (u32 patch = thread_index(); patch < kPatchesDown * Tile::kSlots / 4;
         patch += Tile::kThreads) {
      int row = int(patch % kPatchesDown) * kPadding, slot = int(patch / kPatchesDown) * 4;
      if (row + kPadding <= tile.height && Layout::kOffset % kPadding == 0)
        write_whole(row, slot);
      else if (row < tile.height)
        write_ragged(row, slot);
    }
  }

private:
  static constexpr int kPatchesDown = Tile::kBand / kPadding;
  // Shifts each row of patches to banks of its own.
  static constexpr int kSkew = 128 / kPatchesDown / kVector * kVector;

  static TE_DEVICE u8 *staged(u32 row) {
    u8 *band = Memory::template array<u8, Tile::kBand * Tile::kSlots + kPatchesDown * kSkew>();
    return band + row * Tile::kSlots + row / kPadding * kSkew;
  }

  TE_DEVICE i64 position(int row, int slot) const {
    i64 column = tile.first_column + Tile::column_of_slot(slot);
    return Layout::kOffset + column * Layout::kPitch + tile.first_row + row;
  }

  TE_DEVICE void write_whole(int row, int slot) const {
    struct alignas(16) Column {
      u32 words[4];
    } columns[4];
    const u32 *source = reinterpret_cast<const u32 *>(staged(row) + slot);
    TE_UNROLL
    for (int word = 0; word < 4; ++word) {
      constexpr int kPitch = Tile::kSlots / 4;
      const u32 *quad = source + 4 * word * kPitch;
      u32 a = quad[0], b = quad[kPitch], c = quad[2 * kPitch], d = quad[3 * kPitch];
      u32 left_ab = permute_bytes(a, b, 0x5140), right_ab = permute_bytes(a, b, 0x7362);
      u32 left_cd = permute_bytes(c, d, 0x5140), right_cd = permute_bytes(c, d, 0x7362);
      columns[0].words[word] = permute_bytes(left_ab, left_cd, 0x5410);
      columns[1].words[word] = permute_bytes(left_ab, left_cd, 0x7632);
      columns[2].words[word] = permute_bytes(right_ab, right_cd, 0x5410);
      columns[3].words[word] = permute_bytes(right_ab, right_cd, 0x7632);
    }
    T *target = buffer + position(row, slot);
    TE_UNROLL
    for (int column = 0; column < 4; ++column)
      if (tile.has_slot(slot + column))
        *reinterpret_cast<Column *>(target + column * Layout::kPitch) = columns[column];
  }

  TE_DEVICE void write_ragged(int row, int slot) const {
    int count = tile.height - row < kPadding ? tile.height - row : kPadding;
    TE_NO_UNROLL
    for (int column = slot; column < slot + 4 && tile.has_slot(column); ++column) {
      i64 first = position(row, column);
      TE_NO_UNROLL
      for (int index = 0; index < count; ++index)
        buffer[first + index] = T{staged(row + index)[column]};
      if (Layout::kPadded && tile.is_last_band && row + count == tile.height)
        pad(buffer, first + count);
    }
  }

  const Tile &tile;
  T *buffer;
};

} // namespace te
