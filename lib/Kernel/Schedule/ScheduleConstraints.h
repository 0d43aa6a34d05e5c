// What a tile program asks of its schedule. Fusion consults this, so that it forms no tile program
// that cannot be scheduled.

#ifndef TE_LIB_KERNEL_SCHEDULE_SCHEDULECONSTRAINTS_H
#define TE_LIB_KERNEL_SCHEDULE_SCHEDULECONSTRAINTS_H

#include "dialects/kernel/Ops.h"
#include "te/Target/Target.h"

namespace mlir::te::kernel {

/// A longer segment takes more than one vector for each lane of a warp.
constexpr int64_t kLongestShortSegment = 256;

struct ScheduleConstraints {
  int64_t columns = 0;
  /// 0 if the columns are independent.
  int64_t segment = 0;
  bool reducesRows = false;
  /// The largest block, in the tile program's own rows and columns. Blocks down the columns do not
  /// count in `blockRows`, since a transposed body takes them.
  int64_t blockRows = 1, blockColumns = 1;
  int64_t transposedStores = 0, transposedBodies = 0;

  /// The bytes that a thread holds for each of its columns, by the tensor and offset that they are
  /// for.
  llvm::SmallDenseMap<std::pair<Value, int64_t>, int64_t> heldBytes{};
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
