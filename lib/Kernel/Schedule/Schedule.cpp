// Rounds the preferred schedule of each tile program to one that is legal and fits the target.

#include "Schedule.h"

#include "DefaultSchedules.h"
#include "ScheduleConstraints.h"

#include <numeric>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;
using llvm::divideCeilSigned;

static constexpr int64_t kWarp = 32, kMostThreads = 1024, kLeastCtas = 100;
static constexpr int64_t kVector = ScheduleAttr::kVectorColumns;
/// A transposed store writes this many rows of a column at once.
static constexpr int64_t kPatchRows = 16;
/// The tile that a transposed body takes, which holds whole blocks of every recipe.
static constexpr int64_t kBodyRows = 128;
/// A step of such a body has one row for this many threads.
static constexpr int64_t kThreadsPerBodyRow = 4;

static int64_t roundUp(int64_t number, int64_t multiple) {
  return divideCeilSigned(number, multiple) * multiple;
}
static int64_t floorPowerOfTwo(int64_t number) {
  return int64_t(llvm::bit_floor(uint64_t(std::max<int64_t>(number, 1))));
}
static int64_t ceilPowerOfTwo(int64_t number) { return int64_t(llvm::PowerOf2Ceil(number)); }

/// The threads that share a long segment: the fewest whole warps that take as few vectors each as
/// `limit` threads would.
static int64_t getTeamSize(int64_t segment, int64_t limit) {
  int64_t vectors = divideCeilSigned(segment, kVector);
  limit = std::min(limit, kMostThreads);
  return roundUp(divideCeilSigned(vectors, divideCeilSigned(vectors, roundUp(limit, kWarp))),
                 kWarp);
}

/// A step of a transposed body must hold whole blocks.
static int64_t getLeastThreads(KernelOp kernel) {
  int64_t threads = 2 * kWarp;
  kernel.walk([&](BlockAmaxOp max) {
    if (isa<TransposedOp>(max->getParentOp()))
      threads = std::max(threads, kThreadsPerBodyRow * int64_t(max.getRows()));
  });
  return threads;
}

/// The tile program that has the most columns decides, unless a long segment needs more.
static int64_t chooseThreads(KernelOp kernel, const Preferences &given) {
  int64_t threads = 0, team = 0, mostColumns = 0;
  bool needsPowerOfTwo = false;
  for (Operation &part : *kernel.getBody()) {
    if (auto deviceCall = dyn_cast<DeviceCallOp>(part))
      return int64_t(deviceCall.getThreads());
    auto tileProgram = dyn_cast<TileProgramOp>(part);
    if (!tileProgram)
      continue;
    if (tileProgram.getSchedule())
      return tileProgram.getScheduleAttr().getThreads();
    ScheduleConstraints constraints = ScheduleConstraints::of(tileProgram);
    Preferences preferences = completePreferences(tileProgram, given);
    needsPowerOfTwo |=
        constraints.transposedBodies || constraints.blockRows > 1 || tileProgram.getGroups();
    if (constraints.hasLongSegment() && !constraints.runsInChunks())
      team = std::max(team, getTeamSize(constraints.segment, *preferences.threadsPerRow));
    if (std::exchange(mostColumns, std::max(mostColumns, constraints.columns)) <
        constraints.columns)
      threads = std::clamp<int64_t>(*preferences.threads, getLeastThreads(kernel), kMostThreads);
  }
  if (!team || needsPowerOfTwo)
    return floorPowerOfTwo(std::max(threads, team));
  return team * floorPowerOfTwo(threads / team);
}

namespace {

/// Chooses the fields of one tile program's schedule, each from those before it.
class TileProgramScheduler {
public:
  /// `given` has the kernel's threads.
  TileProgramScheduler(TileProgramOp tileProgram, const Preferences &given)
      : tileProgram(tileProgram), constraints(ScheduleConstraints::of(tileProgram)),
        threads(*given.threads), preferences(completePreferences(tileProgram, given)),
        hasGivenTileRows(given.tileRows.has_value()),
        hasGivenShape(given.width || given.threadsPerRow || given.prefetch) {}

  /// Few columns to a CTA, since each CTA has all the rows to add up.
  void chooseForFold() {
    spreadColumns(/*width=*/32);
    rowsPerThread = 4;
    tileProgram.setScheduleAttr(getSchedule());
  }

  /// A CTA loops over one row, and holds the preferred width of it at a time.
  void chooseForChunks() {
    segmentColumns = constraints.segment;
    threadsPerRow = threads;
    tileRows = rowTeams = 1;
    chunks = divideCeilSigned(segmentColumns, roundUp(*preferences.width, threads * kVector));
    reversed = preferences.reversed.value_or(1);
    occupancy = std::min(*preferences.occupancy, 2 * kMostThreads / threads);
    tileProgram.setScheduleAttr(getSchedule());
  }

  /// Fails if even the smallest tile takes more shared memory than there is.
  LogicalResult choose(int64_t rowBound, const Target &target) {
    widenForFewRows(rowBound);
    int64_t width = *preferences.width, height = std::min(*preferences.tileRows, rowBound);
    // A CTA takes whole long rows, so few of those need short tiles to fill the card.
    if (!hasGivenTileRows && constraints.hasLongSegment() && rowBound < kLeastCtas * height)
      height = std::min(height, kPatchRows);
    prefetch = *preferences.prefetch;
    // The rows that were written or read last are the ones still in L2.
    reversed = preferences.reversed.value_or(1);
    for (;;) {
      spreadColumns(width);
      spreadRows(height);
      tileProgram.setScheduleAttr(getSchedule());
      if (tileProgram.getSharedBytes() <= target.sharedBytes)
        break;
      if (prefetch > 1)
        --prefetch;
      else if (height > kPatchRows)
        height /= 2;
      else if (width > kVector)
        width /= 2;
      else if (!constraints.hasLongSegment() &&
               *preferences.threadsPerRow * kVector < constraints.segment)
        *preferences.threadsPerRow *= 2;
      else
        return failure();
    }
    // CTAs that shared memory has no room for would only cost the others registers.
    int64_t fitting = target.sharedBytes / std::max<int64_t>(tileProgram.getSharedBytes(), 1);
    occupancy = std::min({*preferences.occupancy, fitting, kMostThreads / threads});
    tileProgram.setScheduleAttr(getSchedule());
    return success();
  }

private:
  ScheduleAttr getSchedule() {
    return ScheduleAttr::get(tileProgram.getContext(), tileRows, segmentColumns, segmentsPerCta,
                             threadsPerRow, rowTeams, rowsPerThread, prefetch, occupancy, reversed,
                             chunks);
  }

  bool loadsTransposed() {
    return llvm::any_of(tileProgram.getOps<LoadOp>(),
                        [](LoadOp load) { return load.getColumnStride() > 1; });
  }

  /// A flat buffer is one row, and teams of threads for further rows would be idle.
  void widenForFewRows(int64_t rowBound) {
    if (hasGivenShape || constraints.segment || tileProgram.getGroups() ||
        tileProgram->getParentOfType<KernelOp>().getMainloop() || constraints.transposedStores ||
        constraints.transposedBodies || constraints.blockRows > 1 || loadsTransposed())
      return;
    while (threads / *preferences.threadsPerRow > ceilPowerOfTwo(rowBound) &&
           2 * *preferences.width <= constraints.columns) {
      *preferences.threadsPerRow *= 2;
      *preferences.width *= 2;
    }
    // A single step has nothing to prefetch, so each thread takes four vectors at once. A flat sum
    // and a flat add reach 106% and 96% of a copy that way, and 49% and 62% with one.
    constexpr int64_t kVectors = 4;
    if (rowBound == 1 && constraints.columns >= kLeastCtas * kVectors * *preferences.width) {
      *preferences.width *= kVectors;
      preferences.prefetch = 0;
    }
  }

  void spreadColumns(int64_t width) {
    int64_t segment = constraints.segment;
    width = std::max(ceilPowerOfTwo(std::min(width, constraints.columns)), kVector);
    width =
        std::max(width, std::min(constraints.blockColumns, ceilPowerOfTwo(constraints.columns)));
    // A step must not be taller than the tile of a group.
    int64_t leastAcross =
        tileProgram.getGroups() ? std::max<int64_t>(threads / kGroupTileRows, 1) : 1;
    width = std::max(width, leastAcross * kVector);
    segmentsPerCta = 1;
    if (constraints.hasLongSegment()) {
      segmentColumns = segment;
      for (threadsPerRow = std::min(getTeamSize(segment, *preferences.threadsPerRow), threads);
           threads % threadsPerRow != 0;)
        threadsPerRow += kWarp;
    } else if (!segment ||
               (!constraints.reducesRows && segment >= kVector && llvm::isPowerOf2_64(segment))) {
      segmentColumns = std::max(width, segment);
      threadsPerRow = std::max(floorPowerOfTwo(*preferences.threadsPerRow), leastAcross);
      threadsPerRow = std::gcd(std::min(threadsPerRow, segmentColumns / kVector), threads);
    } else {
      segmentColumns = segment;
      threadsPerRow = ceilPowerOfTwo(divideCeilSigned(segment, kVector));
      segmentsPerCta = std::max<int64_t>(width / kVector / threadsPerRow, 1);
      if (llvm::isPowerOf2_64(segment) && constraints.blockColumns == 1) {
        int64_t across = std::max(floorPowerOfTwo(*preferences.threadsPerRow), leastAcross);
        threadsPerRow = std::clamp<int64_t>(across / segmentsPerCta, 1, threadsPerRow);
      }
      segmentsPerCta = std::gcd(segmentsPerCta, threads / threadsPerRow);
    }
    rowTeams = threads / (threadsPerRow * segmentsPerCta);
  }

  void spreadRows(int64_t height) {
    rowsPerThread =
        floorPowerOfTwo(std::min(*preferences.rowsPerThread, ceilPowerOfTwo(height) / rowTeams));
    rowsPerThread = std::max(rowsPerThread, constraints.blockRows / rowTeams);
    if (tileProgram.getGroups()) {
      height = std::min(ceilPowerOfTwo(height), kGroupTileRows);
      rowsPerThread = std::min(rowsPerThread, kGroupTileRows / rowTeams);
    }
    int64_t unit = std::lcm(rowTeams * rowsPerThread, constraints.transposedBodies   ? kBodyRows
                                                      : constraints.transposedStores ? kPatchRows
                                                                                     : 1);
    if (loadsTransposed())
      unit = std::lcm(unit, kVector);
    tileRows = roundUp(height, unit);
  }

  TileProgramOp tileProgram;
  ScheduleConstraints constraints;
  int64_t threads;
  Preferences preferences;
  bool hasGivenTileRows, hasGivenShape;
  int64_t tileRows = 0, segmentColumns = 0, segmentsPerCta = 1, threadsPerRow = 0, rowTeams = 0,
          rowsPerThread = 1, prefetch = 0, occupancy = 1, chunks = 1;
  bool reversed = false;
};

} // namespace

/// Whether one CTA takes the totals of a column, such as a loss for each token, in less time than
/// a second launch would take to fold them.
static bool isSmallTotal(TileProgramOp tileProgram, const ProgramDims &dims) {
  constexpr int64_t kMostRows = 32 << 10;
  return tileProgram.getColumns() == 1 && !tileProgram.getSegment() && !tileProgram.getGroups() &&
         dims.getBound(tileProgram.getRowCount()) <= kMostRows &&
         !tileProgram.getOps<ColumnReduceOp>().empty() &&
         llvm::all_of(*tileProgram.getBody(),
                      [](Operation &op) { return isa<ColumnReduceOp>(op) || canRunInChunks(&op); });
}

LogicalResult kernel::scheduleKernel(KernelOp kernel, const ProgramDims &dims, const Target &target,
                                     const Preferences &preferences, bool folds) {
  Preferences given = preferences;
  given.threads = chooseThreads(kernel, preferences);
  for (TileProgramOp tileProgram : kernel.getOps<TileProgramOp>()) {
    if (tileProgram.getSchedule())
      continue;
    TileProgramScheduler scheduler(tileProgram, given);
    if (folds || (!kernel.getMainloop() && isSmallTotal(tileProgram, dims)))
      scheduler.chooseForFold();
    else if (ScheduleConstraints::of(tileProgram).runsInChunks())
      scheduler.chooseForChunks();
    else if (failed(scheduler.choose(dims.getBound(tileProgram.getRowCount()), target)))
      return tileProgram.emitError()
             << "a kernel needs " << tileProgram.getSharedBytes() << " bytes of shared memory, and "
             << target.name << " has " << target.sharedBytes << "; use narrower norms or heads";
  }
  return success();
}
