// The skeleton of a tile program: which rows and columns a CTA and each of its threads hold.

#pragma once

#include "core/warp.cuh"
#include "tile/fragment.cuh"

namespace te {

// The shared memory that the compiler has set aside for one primitive.
template <int Offset, int Bytes>
struct Shared {
  template <class T, int Count>
  static TE_DEVICE T *array() {
    static_assert(Count * sizeof(T) <= Bytes, "the compiler granted too little shared memory");
    return reinterpret_cast<T *>(shared_memory() + Offset);
  }
};

// How threads share the columns of a CTA. `Schedule` has the fields of #te_kernel.schedule. Rows
// and columns are counted from the CTA's corner unless a name says otherwise.
template <class Schedule>
class Threads : public Schedule {
public:
  using Schedule::kSegmentColumns, Schedule::kSegmentsPerCta, Schedule::kThreadsPerRow,
      Schedule::kRowTeams, Schedule::kRowsPerThread;

  static constexpr int kThreads = kThreadsPerRow * kSegmentsPerCta * kRowTeams;
  static constexpr int kVectors =
      (kSegmentColumns - 1) / (Schedule::kChunks * kThreadsPerRow * kVector) + 1;
  static constexpr int kStepRows = kRowTeams * kRowsPerThread;
  // A slot is a column that some thread holds, whether or not the matrix has it.
  static constexpr int kSegmentSlots = kThreadsPerRow * kVectors * kVector;
  static constexpr int kSlots = kSegmentsPerCta * kSegmentSlots;

  using Full = Fragment<kRowsPerThread, kVectors * kVector>;
  using PerRow = Fragment<kRowsPerThread, 1>;
  using PerColumn = Fragment<1, kVectors * kVector>;

  TE_DEVICE Threads() {
    u32 thread = thread_index();
    thread_in_row = int(thread % kThreadsPerRow);
    segment = int(thread / kThreadsPerRow % kSegmentsPerCta);
    team = kRowTeams == 1 ? 0 : int(thread / (kThreadsPerRow * kSegmentsPerCta));
  }

  TE_DEVICE int column_in_segment(int vector) const {
    return (Schedule::kChunks == 1 ? 0 : chunk * kSegmentSlots) +
           (vector * kThreadsPerRow + thread_in_row) * kVector;
  }
  TE_DEVICE int column(int vector) const {
    return segment * kSegmentColumns + column_in_segment(vector);
  }
  TE_DEVICE int slot(int vector) const {
    return segment * kSegmentSlots + column_in_segment(vector);
  }

  static TE_DEVICE int column_of_slot(int slot) {
    return kSegmentColumns == kSegmentSlots
               ? slot
               : slot / kSegmentSlots * kSegmentColumns + slot % kSegmentSlots;
  }

  int thread_in_row, segment, team, chunk = 0;
};

// Some rows by some segments of a matrix of `Schedule::kColumns` columns.
template <class Schedule>
class Tile : public Threads<Schedule> {
  using Base = Threads<Schedule>;

public:
  using Base::kTileRows, Base::kSegmentColumns, Base::kSegmentSlots, Base::kStepRows,
      Base::kRowTeams, Base::kColumns;

  static constexpr int kWidth = Base::kSegmentsPerCta * kSegmentColumns;
  static constexpr u32 kTilesAcross = u32((kColumns + kWidth - 1) / kWidth);
  // From one of a thread's rows to the next.
  static constexpr int kRowSpacing = kRowTeams;
  // Each vector starts at a multiple of eight columns, and lies wholly inside or outside.
  static constexpr bool kAlignedVectors =
      kSegmentColumns % kVector == 0 || kSegmentColumns >= kColumns;
  static constexpr bool kWholeVectors = kAlignedVectors && kColumns % kVector == 0;
  // Whether what is stored transposed gets zeros from the last row to the end of the tile.
  static constexpr bool kFillsTile = false;
  // Whether `first_row` is a multiple of kTileRows.
  static constexpr bool kAlignedRows = true;

  TE_DEVICE Tile(u32 cta, i64 rows) {
    if constexpr (Schedule::kReversed && kTileRows != 0)
      cta = u32((rows + kTileRows - 1) / kTileRows) * kTilesAcross - 1 - cta;
    row_tile = cta / kTilesAcross;
    first_row = i64(row_tile) * kTileRows;
    first_column = i64(cta % kTilesAcross) * kWidth;
    is_last_row_tile = kTileRows == 0 || rows - first_row <= kTileRows;
    height = is_last_row_tile ? int(rows - first_row) : kTileRows;
  }

  TE_DEVICE Tile at_chunk(int index) const {
    Tile moved = *this;
    moved.chunk = index;
    return moved;
  }

  static TE_DEVICE bool has_group() { return true; }
  TE_DEVICE bool is_first_row_tile() const { return first_row == 0; }

  TE_DEVICE int steps() const {
    return kTileRows == kStepRows ? 1 : int(u32(height + kStepRows - 1) / kStepRows);
  }

  TE_DEVICE int row(int step, int index) const {
    return (step * Base::kRowsPerThread + index) * kRowTeams + this->team;
  }

  TE_DEVICE int row_in_step(int index) const { return row(0, index); }

  TE_DEVICE bool has_row(int step, int index) const {
    return index * kRowTeams < height - row(step, 0);
  }

  TE_DEVICE bool has_column(int vector, int element) const {
    return holds(this->segment, this->column_in_segment(vector) + (kWholeVectors ? 0 : element));
  }

  TE_DEVICE bool has_slot(int slot) const {
    return holds(slot / kSegmentSlots, slot % kSegmentSlots);
  }

  // One thread of each row is told where the matrix ends, and the others get 0.
  TE_DEVICE i64 end_of_row() const { return first_column + this->column(0) == 0 ? kColumns : 0; }

  u32 row_tile;
  i64 first_row, first_column;
  bool is_last_row_tile;
  int height;

private:
  TE_DEVICE bool holds(int segment_index, int position) const {
    return (kSegmentColumns == Schedule::kChunks * kSegmentSlots || position < kSegmentColumns) &&
           (kColumns % kWidth == 0 ||
            first_column + segment_index * kSegmentColumns + position < kColumns);
  }
};

// Elements from a thread's first vector of a step to another of its vectors, as a constant.
template <class Tile>
TE_DEVICE i64 distance(int row, int vector, i64 row_stride, i64 column_stride = 1) {
  return row * Tile::kRowSpacing * row_stride +
         vector * Tile::kThreadsPerRow * kVector * column_stride;
}

} // namespace te
