// te_kernel.transposed: a tile gathers in shared memory, and a second tile program runs over its
// transpose. Blocks that lie down the columns then lie along the rows like any others.

#pragma once

#include "tile/tile.cuh"

namespace te {

// The columns of `Outer` as rows, of which each thread holds neighbours, and its tile as columns.
template <class Schedule, class Outer>
class TransposedTile : public Threads<Schedule> {
  using Base = Threads<Schedule>;
  static_assert(Outer::kAlignedVectors && Base::kSlots == Outer::kTileRows);

public:
  static constexpr int kRowSpacing = 1;
  // A last vector is filled up with zeros.
  static constexpr bool kAlignedVectors = true, kWholeVectors = true, kAlignedRows = true;
  // What fills the outer tile are columns here.
  static constexpr bool kFillsTile = false;

  TE_DEVICE explicit TransposedTile(const Outer &outer)
      : first_row(outer.first_column), first_column(outer.first_row), outer(outer),
        end(outer.is_last_row_tile && this->thread_in_row == 0 ? outer.first_row + outer.height
                                                               : 0) {}

  static TE_DEVICE int steps() { return (Outer::kSlots + Base::kStepRows - 1) / Base::kStepRows; }

  TE_DEVICE int outer_slot(int step, int index) const {
    return (step * Base::kRowTeams + this->team) * Base::kRowsPerThread + index;
  }

  TE_DEVICE int row(int step, int index) const {
    return Outer::column_of_slot(outer_slot(step, 0)) + index;
  }

  // Unlike `row`, this counts unused slots too, so that no two threads get the same number.
  TE_DEVICE int row_in_step(int index) const { return outer_slot(0, index); }

  TE_DEVICE bool has_row(int step, int index) const {
    int slot = outer_slot(step, index);
    return (Outer::kSlots % Base::kStepRows == 0 || slot < Outer::kSlots) && outer.has_slot(slot);
  }

  TE_DEVICE bool has_column(int vector, int) const {
    return Outer::kFillsTile ? outer.has_group() : this->column(vector) < width();
  }

  TE_DEVICE bool has_group() const { return outer.has_group(); }
  TE_DEVICE int width() const { return outer.height; }

  TE_DEVICE i64 end_of_row() const { return end; }

  i64 first_row, first_column;

private:
  const Outer &outer;
  i64 end;
};

template <class Outer, class Schedule, class Memory, class T>
class Transposer {
public:
  using Tile = TransposedTile<Schedule, Outer>;

  TE_DEVICE explicit Transposer(const Outer &outer) : outer(outer) {}

  template <class Value>
  TE_DEVICE void add(int step, const Value &value) {
    TE_UNROLL
    for (int row = 0; row < Outer::kRowsPerThread; ++row) {
      TE_UNROLL
      for (int vector = 0; vector < Outer::kVectors; ++vector) {
        Vector<T> narrowed = value.template narrowed<T>(row, vector);
        if (outer.has_row(step, row))
          *reinterpret_cast<Vector<T> *>(staged(outer.row(step, row)) + outer.slot(vector)) =
              narrowed;
      }
    }
  }

  TE_DEVICE Tile finish() const {
    constexpr u32 kAcross = Outer::kSlots / kVector;
    const u32 end = Outer::kFillsTile ? Outer::kTileRows : (outer.height + kVector - 1) & -kVector;
    TE_NO_UNROLL
    for (u32 index = outer.height * kAcross + thread_index(); index < end * kAcross;
         index += Outer::kThreads)
      reinterpret_cast<Vector<T> *>(staged(index / kAcross))[index % kAcross] = {};
    sync_cta();
    return Tile(outer);
  }

  // A thread's rows are neighbours in shared memory, so widening them transposes for free.
  TE_DEVICE auto read(const Tile &tile, int step) const {
    constexpr int kWords = Tile::kRowsPerThread * int(sizeof(T)) / 4;
    struct alignas(4 * kWords) Neighbours {
      u32 words[kWords];
    };
    constexpr bool kStaysPacked = is_same<T, bf16> && Tile::kRowsPerThread == 2;
    Bf16RowPair<Tile::kVectors * kVector> packed;
    typename Tile::Full result;
    int slot = tile.outer_slot(step, 0);
    if (Outer::kSlots % Tile::kStepRows != 0 && slot >= Outer::kSlots)
      slot = 0;
    TE_UNROLL
    for (int column = 0; column < Tile::kVectors * kVector; ++column) {
      const T *source =
          staged(tile.column(column / kVector)) + column % kVector * Outer::kSlots + slot;
      Neighbours neighbours = *reinterpret_cast<const Neighbours *>(source);
      packed.words[column] = neighbours.words[0];
      Vector<T> vector = {};
      TE_UNROLL
      for (int word = 0; word < kWords; ++word)
        vector.words[word] = neighbours.words[word];
      TE_UNROLL
      for (int row = 0; row < Tile::kRowsPerThread; ++row)
        result.values[row][column] = vector.widened(row);
    }
    if constexpr (kStaysPacked)
      return packed;
    else
      return result;
  }

private:
  // Sixteen bytes of skew for each eight rows give each lane banks of its own.
  static constexpr int kSkew = 16 / int(sizeof(T));

  static TE_DEVICE T *staged(u32 row) {
    T *first = Memory::template array<T, Outer::kTileRows * Outer::kSlots +
                                             Outer::kTileRows / kVector * kSkew>();
    return first + row * Outer::kSlots + row / kVector * kSkew;
  }

  const Outer &outer;
};

// te_kernel.hadamard. Two neighbouring lanes hold each run of 16 columns.
template <class Tile, class Value>
TE_DEVICE typename Tile::Full hadamard(const Tile &tile, const Value &value) {
  constexpr u32 kNegated = 0xD7E8;
  const bool is_second = tile.thread_in_row % 2;
  typename Tile::Full result;
  TE_UNROLL
  for (int piece = 0; piece < Tile::kRowsPerThread * Tile::kVectors; ++piece) {
    int row = piece / Tile::kVectors, first = piece % Tile::kVectors * kVector;
    float terms[kVector];
    TE_UNROLL
    for (int element = 0; element < kVector; ++element) {
      bool negated = kNegated >> (is_second * kVector + element) & 1;
      terms[element] = value.at(row, first + element) * (negated ? -1.0f : 1.0f);
    }
    hadamard_butterflies(terms);
    bool is_whole = (tile.column(first / kVector) | 15) < tile.width();
    TE_UNROLL
    for (int element = 0; element < kVector; ++element) {
      float sum = fmaf(terms[element], is_second ? -1.0f : 1.0f, shuffle_xor(terms[element], 1));
      result.values[row][first + element] = is_whole ? sum * 0.25f : value.at(row, first + element);
    }
  }
  return result;
}

} // namespace te
