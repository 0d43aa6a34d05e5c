// Stores and loads codes that lie transposed in device memory, by way of shared memory.

#pragma once

#include "load.cuh"
#include "store.cuh"

namespace te {

// Gathers a band of one-byte elements, row by row. Each thread then turns patches of 16
// rows by 4 columns in registers, and writes 16 bytes to each column.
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

  // Neighbouring threads go down a column, so that their stores are contiguous.
  TE_DEVICE void finish() const {
    if (!tile.has_group())
      return;
    sync_block();
    if (Tile::kFillsBand && tile.height < Tile::kBand)
      fill_band();
    TE_NO_UNROLL
    for (u32 patch = thread_index(); patch < kPatchesDown * Tile::kSlots / 4;
         patch += Tile::kThreads) {
      int row = int(patch % kPatchesDown) * kPatchRows, slot = int(patch / kPatchesDown) * 4;
      const u8 *source = staged(row) + slot;
      if (Tile::kFillsBand ||
          (row + kPatchRows <= tile.height && Layout::kOffset % kPatchRows == 0))
        write_whole(source, row, slot);
      else if (row < tile.height)
        write_ragged(source, row, slot);
    }
  }

private:
  static constexpr int kPatchRows = 16;
  static constexpr int kPatchesDown = Tile::kBand / kPatchRows;
  // Shifts each row of patches to banks of its own.
  static constexpr int kSkew = 128 / kPatchesDown / kVector * kVector;

  static TE_DEVICE u8 *staged(u32 row) {
    u8 *rows = Memory::template array<u8, Tile::kBand * Tile::kSlots + kPatchesDown * kSkew>();
    return rows + row * Tile::kSlots + row / kPatchRows * kSkew;
  }

  TE_DEVICE void fill_band() const {
    static_assert(!Tile::kFillsBand || Layout::kOffset % kPatchRows == 0);
    constexpr u32 kAcross = Tile::kSlots / kVector;
    TE_NO_UNROLL
    for (u32 index = tile.height * kAcross + thread_index(); index < Tile::kBand * kAcross;
         index += Tile::kThreads)
      reinterpret_cast<Vector<T> *>(staged(index / kAcross))[index % kAcross] = {};
    sync_block();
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

  TE_DEVICE void write_ragged(const u8 *source, int row, int slot) const {
    int count = tile.height - row < kPatchRows ? tile.height - row : kPatchRows;
    TE_NO_UNROLL
    for (int column = 0; column < 4 && tile.has_slot(slot + column); ++column) {
      i64 first = position(row, slot + column);
      TE_NO_UNROLL
      for (int index = 0; index < count; ++index)
        buffer[first + index] = T{source[index * Tile::kSlots + column]};
      if (Layout::kPadded && tile.is_last_band && row + count == tile.height)
        pad(buffer, first + count);
    }
  }

  const Tile &tile;
  T *buffer;
};

// Fetches a whole band along the stored rows, whose padding lets it take whole vectors, and hands
// it out element by element.
template <class Tile, class Layout, class Memory, class T>
class TransposedReader {
  static_assert(Layout::kRow == 1 &&
                (Layout::kOffset | Layout::kColumn | Tile::kBand) % kVector == 0);

public:
  TE_DEVICE TransposedReader(const Tile &tile, const T *buffer) : tile(tile) {
    constexpr int kDown = Tile::kBand / kVector;
    constexpr int kTurns = (kDown * Tile::kSlots + Tile::kThreads - 1) / Tile::kThreads;
    TE_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      u32 piece = turn * Tile::kThreads + thread_index();
      int row = int(piece % kDown) * kVector, slot = int(piece / kDown);
      if (slot >= Tile::kSlots || row >= tile.height || !tile.has_slot(slot))
        continue;
      i64 column = tile.first_column + Tile::column_of_slot(slot);
      i64 index = Layout::kOffset + column * Layout::kColumn + tile.first_row + row;
      auto vector = *reinterpret_cast<const Vector<T> *>(locate(buffer, index));
      TE_UNROLL
      for (int word = 0; word < int(sizeof(vector) / 4); ++word)
        reinterpret_cast<u32 *>(locate(staged(slot), row))[word] = vector.words[word];
    }
    sync_block();
  }

  TE_DEVICE typename Tile::Full read(int step) const {
    typename Tile::Full result;
    TE_UNROLL
    for (int row = 0; row < Tile::kRows; ++row) {
      TE_UNROLL
      for (int column = 0; column < Tile::kVectors * kVector; ++column) {
        const T *first = staged(tile.slot(column / kVector)) + column % kVector * kPitch;
        result.values[row][column] = widen(element_at(first, tile.row(step, row)));
      }
    }
    return result;
  }

private:
  static constexpr int kPitch = Tile::kBand * kBitsOf<T> / 8;

  // A word of skew for each vector of slots gives each lane a bank of its own.
  static TE_DEVICE T *staged(u32 slot) {
    T *columns = Memory::template array<T, Tile::kSlots * kPitch + Tile::kSlots / kVector * 4>();
    return columns + slot * kPitch + slot / kVector * 4;
  }

  const Tile &tile;
};

} // namespace te
