// The skeleton of a section: which rows and columns a block and each of its threads hold.

#pragma once

#include "fragment.cuh"

namespace te {

constexpr int kWarp = 32;

// The shared memory that the compiler has set aside for one primitive.
template <int Offset, int Bytes>
struct Shared {
  template <class T, int Count>
  static TE_DEVICE T *array() {
    static_assert(Count * sizeof(T) <= Bytes, "the compiler granted too little shared memory");
    return reinterpret_cast<T *>(shared_memory() + Offset);
  }
};

// `Schedule` has the fields of #te_kernel.schedule, and the section's columns. Rows and columns
// are counted from the block's corner unless a name says otherwise.
template <class Schedule>
class Tile : public Schedule {
public:
  using Schedule::kBand, Schedule::kRun, Schedule::kRuns, Schedule::kLanes, Schedule::kGroups,
      Schedule::kRows, Schedule::kColumns;

  static constexpr int kThreads = kLanes * kRuns * kGroups;
  static constexpr int kVectors = (kRun + kLanes * kVector - 1) / (kLanes * kVector);
  static constexpr int kStepRows = kGroups * kRows;
  // A slot is a column that some thread holds, whether or not the matrix has it.
  static constexpr int kRunSlots = kLanes * kVectors * kVector;
  static constexpr int kSlots = kRuns * kRunSlots;
  static constexpr int kWidth = kRuns * kRun;
  static constexpr u32 kTilesAcross = u32((kColumns + kWidth - 1) / kWidth);
  // Each vector lies wholly inside the matrix or wholly outside.
  static constexpr bool kWholeVectors = kRun % kVector == 0 && kColumns % kVector == 0;

  using Full = Fragment<kRows, kVectors * kVector>;
  using PerRow = Fragment<kRows, 1>;
  using PerColumn = Fragment<1, kVectors * kVector>;

  TE_DEVICE Tile(u32 block, i64 rows) {
    if constexpr (Schedule::kReversed && kBand != 0)
      block = u32((rows + kBand - 1) / kBand) * kTilesAcross - 1 - block;
    band = block / kTilesAcross;
    first_row = i64(band) * kBand;
    first_column = i64(block % kTilesAcross) * kWidth;
    is_last_band = kBand == 0 || rows - first_row <= kBand;
    height = is_last_band ? int(rows - first_row) : kBand;
    u32 thread = thread_index();
    lane = int(thread % kLanes);
    run = int(thread / kLanes % kRuns);
    group = kGroups == 1 ? 0 : int(thread / (kLanes * kRuns));
  }

  TE_DEVICE int steps() const {
    return kBand == kStepRows ? 1 : (height + kStepRows - 1) / kStepRows;
  }

  // Where this thread's fragment lies.
  TE_DEVICE int row(int step, int index) const { return (step * kRows + index) * kGroups + group; }
  TE_DEVICE int column_in_run(int vector) const { return (vector * kLanes + lane) * kVector; }
  TE_DEVICE int column(int vector) const { return run * kRun + column_in_run(vector); }
  TE_DEVICE int slot(int vector) const { return run * kRunSlots + column_in_run(vector); }

  // Elements from the thread's first vector of a step to another, as a constant.
  static TE_DEVICE i64 distance(int index, int vector, i64 row_stride, i64 column_stride = 1) {
    return index * kGroups * row_stride + vector * kLanes * kVector * column_stride;
  }

  TE_DEVICE bool has_row(int step, int index) const {
    return index * kGroups < height - row(step, 0);
  }

  TE_DEVICE bool has_column(int vector, int element) const {
    return holds(run, column_in_run(vector) + (kWholeVectors ? 0 : element));
  }

  static TE_DEVICE int column_of_slot(int slot) {
    return kRun == kRunSlots ? slot : slot / kRunSlots * kRun + slot % kRunSlots;
  }

  TE_DEVICE bool has_slot(int slot) const { return holds(slot / kRunSlots, slot % kRunSlots); }

  u32 band;
  i64 first_row, first_column;
  bool is_last_band;
  int height;
  int lane, run, group;

private:
  TE_DEVICE bool holds(int run_index, int position) const {
    return (kRun == kRunSlots || position < kRun) &&
           (kColumns % kWidth == 0 || first_column + run_index * kRun + position < kColumns);
  }
};

} // namespace te
