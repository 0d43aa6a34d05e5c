// Stores and loads codes that lie transposed in device memory, by way of shared memory.

#pragma once

#include "tile/load.cuh"
#include "tile/store.cuh"

namespace te {

// Four lines of four bytes.
struct Square {
  u32 lines[4];
};

TE_DEVICE Square transpose(const Square &square) {
  const auto [a, b, c, d] = square.lines;
  u32 left_ab = permute_bytes(a, b, 0x5140), right_ab = permute_bytes(a, b, 0x7362);
  u32 left_cd = permute_bytes(c, d, 0x5140), right_cd = permute_bytes(c, d, 0x7362);
  return {permute_bytes(left_ab, left_cd, 0x5410), permute_bytes(left_ab, left_cd, 0x7632),
          permute_bytes(right_ab, right_cd, 0x5410), permute_bytes(right_ab, right_cd, 0x7632)};
}

// Gathers a tile of one-byte elements, row by row. Each thread then turns patches of 16
// rows by 4 columns in registers, and writes 16 bytes to each column.
template <class Tile, class Layout, class Memory, class T>
class TransposedWriter {
public:
  TE_DEVICE TransposedWriter(const Tile &tile, T *buffer) : tile(tile), buffer(buffer) {}

  template <class Value>
  TE_DEVICE void add(int step, const Value &value) {
    TE_UNROLL
    for (int row = 0; row < Tile::kRowsPerThread; ++row) {
      TE_UNROLL
      for (int vector = 0; vector < Tile::kVectors; ++vector)
        *reinterpret_cast<Vector<T> *>(staged(tile.row(step, row)) + tile.slot(vector)) =
            value.template narrowed<T>(row, vector);
    }
  }

  // Neighbouring threads go down a column, so that their stores are contiguous.
  TE_DEVICE void finish() const {
    if (!tile.has_group())
      return;
    sync_cta();
    if (Tile::kFillsTile && tile.height < Tile::kTileRows)
      fill_tile();
    TE_NO_UNROLL
    for (u32 patch = thread_index(); patch < kPatchesDown * Tile::kSlots / 4;
         patch += Tile::kThreads) {
      int row = int(patch % kPatchesDown) * kPatchRows, slot = int(patch / kPatchesDown) * 4;
      const u8 *source = staged(row) + slot;
      if (Tile::kFillsTile ||
          (row + kPatchRows <= tile.height && Layout::kOffset % kPatchRows == 0))
        write_whole(source, row, slot);
      else if (row < tile.height)
        write_ragged(source, row, slot);
    }
  }

private:
  static constexpr int kPatchRows = 16;
  static constexpr int kPatchesDown = Tile::kTileRows / kPatchRows;
  // Shifts each row of patches to banks of its own.
  static constexpr int kSkew = 128 / kPatchesDown / kVector * kVector;

  static TE_DEVICE u8 *staged(u32 row) {
    u8 *rows = Memory::template array<u8, Tile::kTileRows * Tile::kSlots + kPatchesDown * kSkew>();
    return rows + row * Tile::kSlots + row / kPatchRows * kSkew;
  }

  TE_DEVICE void fill_tile() const {
    static_assert(!Tile::kFillsTile || Layout::kOffset % kPatchRows == 0);
    constexpr u32 kAcross = Tile::kSlots / kVector;
    TE_NO_UNROLL
    for (u32 index = tile.height * kAcross + thread_index(); index < Tile::kTileRows * kAcross;
         index += Tile::kThreads)
      reinterpret_cast<Vector<T> *>(staged(index / kAcross))[index % kAcross] = {};
    sync_cta();
  }

  TE_DEVICE i64 position(int row, int slot) const {
    i64 column = tile.first_column + Tile::column_of_slot(slot);
    return Layout::kOffset + column * Layout::kPitch + tile.first_row + row;
  }

  TE_DEVICE void write_whole(const u8 *source, int row, int slot) const {
    struct alignas(16) Column {
      u32 words[4];
    } columns[4];
    TE_UNROLL
    for (int word = 0; word < 4; ++word) {
      constexpr int kPitch = Tile::kSlots / 4;
      const u32 *quad = reinterpret_cast<const u32 *>(source) + 4 * word * kPitch;
      const Square turned = transpose({quad[0], quad[kPitch], quad[2 * kPitch], quad[3 * kPitch]});
      TE_UNROLL
      for (int column = 0; column < 4; ++column)
        columns[column].words[word] = turned.lines[column];
    }
    T *target = buffer + position(row, slot);
    TE_UNROLL
    for (int column = 0; column < 4; ++column)
      if (tile.has_slot(slot + column))
        *reinterpret_cast<Column *>(target + column * Layout::kPitch) = columns[column];
  }

  TE_DEVICE void write_ragged(const u8 *source, int row, int slot) const {
    int count = tile.height - row < kPatchRows ? tile.height - row : kPatchRows;
    TE_NO_UNROLL
    for (int column = 0; column < 4 && tile.has_slot(slot + column); ++column) {
      i64 first = position(row, slot + column);
      TE_NO_UNROLL
      for (int index = 0; index < count; ++index)
        buffer[first + index] = T{source[index * Tile::kSlots + column]};
      if (Layout::kPadded && tile.is_last_row_tile && row + count == tile.height)
        pad(buffer, first + count);
    }
  }

  const Tile &tile;
  T *buffer;
};

// Fetches a whole tile along the stored rows, whose padding lets it take whole vectors. Each thread
// turns patches of 8 by 8 codes in registers, so that shared memory holds the tile row by row.
template <class Tile, class Layout, class Memory, class T>
class TransposedReader {
  static_assert(Layout::kRow == 1 &&
                (Layout::kOffset | Layout::kColumn | Tile::kTileRows) % kVector == 0);
  using Patch = Vector<T>[kVector];

public:
  TE_DEVICE TransposedReader(const Tile &tile, const T *buffer) : tile(tile) {
    TE_NO_UNROLL
    for (u32 index = thread_index(); index < kDown * kAcross; index += Tile::kThreads) {
      const int row = int(index % kDown) * kVector, slot = int(index / kDown) * kVector;
      const i64 column = tile.first_column + Tile::column_of_slot(slot);
      const T *first =
          locate(buffer, Layout::kOffset + column * Layout::kColumn + tile.first_row + row);
      Patch patch = {};
      TE_UNROLL
      for (int line = 0; line < kVector; ++line)
        if (row < tile.height && tile.has_slot(slot + (Tile::kWholeVectors ? 0 : line)))
          patch[line] = *reinterpret_cast<const Vector<T> *>(locate(first, line * Layout::kColumn));
      turn(patch);
      TE_UNROLL
      for (int line = 0; line < kVector; ++line)
        staged(row)[line * kAcross + slot / kVector] = patch[line];
    }
    sync_cta();
  }

  TE_DEVICE auto read(int step) const {
    Packed<Tile, Layout, T> present;
    TE_UNROLL
    for (int row = 0; row < Tile::kRowsPerThread; ++row) {
      TE_UNROLL
      for (int vector = 0; vector < Tile::kVectors; ++vector)
        present.vectors[row][vector] = staged(tile.row(step, row))[tile.slot(vector) / kVector];
    }
    return present.widened();
  }

private:
  static constexpr int kDown = Tile::kTileRows / kVector, kAcross = Tile::kSlots / kVector;

  // A vector of skew for each row of patches gives each lane banks of its own.
  static TE_DEVICE Vector<T> *staged(u32 row) {
    return Memory::template array<Vector<T>, Tile::kTileRows * kAcross + kDown>() + row * kAcross +
           row / kVector;
  }

  static TE_DEVICE void turn(Patch &patch) {
    if constexpr (kBitsOf<T> == 8) {
      Square squares[2][2];
      TE_UNROLL
      for (int index = 0; index < 4; ++index) {
        const Vector<T> *lines = patch + index % 2 * 4;
        const int word = index / 2;
        squares[word][index % 2] = transpose({lines[0].words[word], lines[1].words[word],
                                              lines[2].words[word], lines[3].words[word]});
      }
      TE_UNROLL
      for (int line = 0; line < kVector; ++line)
        patch[line] = {
            {squares[line / 4][0].lines[line % 4], squares[line / 4][1].lines[line % 4]}};
    } else {
      // Two lines make a byte for each of their even codes, and one for each of their odd ones.
      Square even, odd;
      TE_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        const u32 low = patch[2 * pair].words[0], high = patch[2 * pair + 1].words[0];
        even.lines[pair] = (low & 0x0F0F0F0Fu) | (high << 4 & 0xF0F0F0F0u);
        odd.lines[pair] = (low >> 4 & 0x0F0F0F0Fu) | (high & 0xF0F0F0F0u);
      }
      even = transpose(even);
      odd = transpose(odd);
      TE_UNROLL
      for (int line = 0; line < kVector; ++line)
        patch[line] = {{(line % 2 ? odd : even).lines[line / 2]}};
    }
  }

  const Tile &tile;
};

} // namespace te
