// What a tile program asks of its schedule. Fusion consults this, so that it forms no tile program
// that cannot be scheduled.

#ifndef TE_LIB_KERNEL_SCHEDULE_SCHEDULECONSTRAINTS_H
#define TE_LIB_KERNEL_SCHEDULE_SCHEDULECONSTRAINTS_H

#include "dialects/kernel/Ops.h"
#include "te/Target/Target.h"

namespace mlir::te::kernel {

/// A longer segment takes more than one vector for each lane of a warp.
constexpr int64_t kLongestShortSegment = 256;

/// What the threads of a tile program hold for each of their columns, by tensor and offset.
struct HeldValues {
  using Key = std::pair<Value, int64_t>;
  /// With the bytes of an element.
  llvm::SmallDenseMap<Key, int64_t> matrices{};
  /// The vectors that it loads and the columns that it reduces, which are held in FP32.
  llvm::SmallDenseSet<Key> vectors{};

  void add(const HeldValues &other) {
    matrices.insert_range(other.matrices);
    vectors.insert_range(other.vectors);
  }
};

struct ScheduleConstraints {
  int64_t columns = 0;
  /// 0 if the columns are independent.
  int64_t segment = 0;
  bool reducesRows = false;
  /// The largest block, in the tile program's own rows and columns. Blocks down the columns do not
  /// count in `blockRows`, since a transposed body takes them.
  int64_t blockRows = 1, blockColumns = 1;
  int64_t transposedStores = 0, transposedBodies = 0;

  HeldValues held;
  bool canRunInChunks = true;
  /// Each reduction over rows takes registers and shared memory of its own.
  int64_t accumulators = 0;

  static ScheduleConstraints of(TileProgramOp tileProgram);

  /// Of two tile programs with the same columns. There are none if their segments differ.
  static std::optional<ScheduleConstraints> combine(const ScheduleConstraints &a,
                                                    const ScheduleConstraints &b);

  bool hasLongSegment() const { return segment > kLongestShortSegment; }

  /// Whether a CTA's registers are too few for the segments that it reduces.
  bool exceedsRegisters() const;
  bool runsInChunks() const { return canRunInChunks && exceedsRegisters(); }

  /// Why no schedule meets these constraints, or nothing if one does.
  StringRef whyIllegal(const Target &target) const;
};

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_SCHEDULE_SCHEDULECONSTRAINTS_H
