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
  using Schedule::kRun, Schedule::kRuns, Schedule::kLanes, Schedule::kGroups, Schedule::kRows;

  static constexpr int kThreads = kLanes * kRuns * kGroups;
  static constexpr int kVectors = (kRun + kLanes * kVector - 1) / (kLanes * kVector);
  static constexpr int kStepRows = kGroups * kRows;
  // A slot is a column that some thread holds, whether or not the matrix has it.
  static constexpr int kRunSlots = kLanes * kVectors * kVector;
  static constexpr int kSlots = kRuns * kRunSlots;

  using Full = Fragment<kRows, kVectors * kVector>;
  using PerRow = Fragment<kRows, 1>;
  using PerColumn = Fragment<1, kVectors * kVector>;

  TE_DEVICE Threads() {
    u32 thread = thread_index();
    lane = int(thread % kLanes);
    run = int(thread / kLanes % kRuns);
    group = kGroups == 1 ? 0 : int(thread / (kLanes * kRuns));
  }

  TE_DEVICE int column_in_run(int vector) const { return (vector * kLanes + lane) * kVector; }
  TE_DEVICE int column(int vector) const { return run * kRun + column_in_run(vector); }
  TE_DEVICE int slot(int vector) const { return run * kRunSlots + column_in_run(vector); }

  static TE_DEVICE int column_of_slot(int slot) {
    return kRun == kRunSlots ? slot : slot / kRunSlots * kRun + slot % kRunSlots;
  }

  int lane, run, group;
};

// A band of rows by some runs of a matrix of `Schedule::kColumns` columns.
template <class Schedule>
class Tile : public Threads<Schedule> {
  using Base = Threads<Schedule>;

public:
  using Base::kBand, Base::kRun, Base::kRunSlots, Base::kStepRows, Base::kGroups, Base::kColumns;

  static constexpr int kWidth = Base::kRuns * kRun;
  static constexpr u32 kTilesAcross = u32((kColumns + kWidth - 1) / kWidth);
  // From one of a thread's rows to the next.
  static constexpr int kRowSpacing = kGroups;
  // Each vector starts at a multiple of eight columns, and lies wholly inside or outside.
  static constexpr bool kAlignedVectors = kRun % kVector == 0 || kRun >= kColumns;
  static constexpr bool kWholeVectors = kAlignedVectors && kColumns % kVector == 0;
  // Whether what is stored transposed gets zeros from the last row to the end of the band.
  static constexpr bool kFillsBand = false;
  // Whether `first_row` is a multiple of the band.
  static constexpr bool kAlignedRows = true;

  TE_DEVICE Tile(u32 cta, i64 rows) {
    if constexpr (Schedule::kReversed && kBand != 0)
      cta = u32((rows + kBand - 1) / kBand) * kTilesAcross - 1 - cta;
    band = cta / kTilesAcross;
    first_row = i64(band) * kBand;
    first_column = i64(cta % kTilesAcross) * kWidth;
    is_last_band = kBand == 0 || rows - first_row <= kBand;
    height = is_last_band ? int(rows - first_row) : kBand;
  }

  static TE_DEVICE bool has_group() { return true; }
  TE_DEVICE bool is_first_band() const { return first_row == 0; }

  TE_DEVICE int steps() const {
    return kBand == kStepRows ? 1 : int(u32(height + kStepRows - 1) / kStepRows);
  }

  TE_DEVICE int row(int step, int index) const {
    return (step * Base::kRows + index) * kGroups + this->group;
  }

  TE_DEVICE int row_in_step(int index) const { return row(0, index); }

  TE_DEVICE bool has_row(int step, int index) const {
    return index * kGroups < height - row(step, 0);
  }

  TE_DEVICE bool has_column(int vector, int element) const {
    return holds(this->run, this->column_in_run(vector) + (kWholeVectors ? 0 : element));
  }

  TE_DEVICE bool has_slot(int slot) const { return holds(slot / kRunSlots, slot % kRunSlots); }

  // One thread of each row is told where the matrix ends, and the others get 0.
  TE_DEVICE i64 end_of_row() const { return first_column + this->column(0) == 0 ? kColumns : 0; }

  u32 band;
  i64 first_row, first_column;
  bool is_last_band;
  int height;

private:
  TE_DEVICE bool holds(int run_index, int position) const {
    return (kRun == kRunSlots || position < kRun) &&
           (kColumns % kWidth == 0 || first_column + run_index * kRun + position < kColumns);
  }
};

// Elements from a thread's first vector of a step to another of its vectors, as a constant.
template <class Tile>
TE_DEVICE i64 distance(int row, int vector, i64 row_stride, i64 column_stride = 1) {
  return row * Tile::kRowSpacing * row_stride + vector * Tile::kLanes * kVector * column_stride;
}

} // namespace te
