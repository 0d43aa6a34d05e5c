#include "Schedule.h"

#include "Demands.h"

#include <numeric>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;
using llvm::divideCeilSigned;

static constexpr int64_t kWarp = 32;
static constexpr int64_t kVector = ScheduleAttr::kVectorColumns;
/// A transposed store writes this many rows of a column at once.
static constexpr int64_t kPatchRows = 16;
/// The band that a transposed body takes, which holds whole blocks of every recipe.
static constexpr int64_t kBodyRows = 128;

/// Blocks that gather longer rows than this for a transposed store each need a multiprocessor.
static constexpr int64_t kSharedRow = 2048;
/// Up to this length, a row is quickest with one vector for each lane.
static constexpr int64_t kNarrowRow = 1024;

static int64_t roundUp(int64_t number, int64_t multiple) {
  return divideCeilSigned(number, multiple) * multiple;
}
static int64_t floorPowerOfTwo(int64_t number) {
  return int64_t(llvm::bit_floor(uint64_t(std::max<int64_t>(number, 1))));
}
static int64_t ceilPowerOfTwo(int64_t number) { return int64_t(llvm::PowerOf2Ceil(number)); }

/// The lanes that share a long segment: the fewest whole warps that take as few vectors each as
/// `limit` lanes would.
static int64_t getTeamSize(int64_t segment, int64_t limit) {
  int64_t vectors = divideCeilSigned(segment, kVector);
  return roundUp(divideCeilSigned(vectors, divideCeilSigned(vectors, roundUp(limit, kWarp))),
                 kWarp);
}

/// Two vectors for each lane halve the cost of a row's sums, and still leave room in the registers.
static int64_t chooseTeamSize(int64_t segment, const Preferences &preferences) {
  int64_t vectors = segment <= kNarrowRow ? 1 : 2;
  int64_t limit = preferences.lanes.value_or(
      std::min<int64_t>(divideCeilSigned(segment, vectors * kVector), 512));
  return getTeamSize(segment, std::min<int64_t>(limit, 1024));
}

static int64_t chooseThreads(KernelOp kernel, const Preferences &preferences) {
  int64_t team = 0;
  bool needsPowerOfTwo = false, stagesRows = false;
  for (Operation &part : *kernel.getBody()) {
    if (isa<MainloopOp>(part))
      continue;
    auto section = dyn_cast<SectionOp>(part);
    if (!section)
      return cast<RoutineOp>(part).getThreads();
    if (section.getSchedule())
      return section.getScheduleAttr().getThreads();
    Demands demands = Demands::of(section);
    needsPowerOfTwo |= demands.transposedBodies || demands.windowRows > 1;
    if (demands.hasLongSegment()) {
      team = std::max(team, chooseTeamSize(demands.segment, preferences));
      stagesRows |= demands.transposedStores && demands.segment > kSharedRow;
    }
  }
  // Staging long rows takes the whole of a multiprocessor's shared memory, and so all its threads.
  int64_t threads =
      std::clamp<int64_t>(preferences.threads.value_or(stagesRows ? 512 : 256), 2 * kWarp, 1024);
  if (!team || needsPowerOfTwo)
    return floorPowerOfTwo(std::max(threads, team));
  return team * floorPowerOfTwo(threads / team);
}

namespace {

/// Chooses the fields of one section's schedule, each from those before it.
class SectionScheduler {
public:
  SectionScheduler(SectionOp section, int64_t threads, const Preferences &preferences)
      : section(section), demands(Demands::of(section)), threads(threads),
        preferences(preferences) {}

  void chooseForFold() {
    spreadColumns(/*width=*/32);
    rows = 4;
    section.setScheduleAttr(getSchedule());
  }

  /// Fails if even the smallest tile takes more shared memory than there is.
  LogicalResult choose(int64_t rowBound, const Target &target) {
    bool isLong = demands.hasLongSegment();
    bool isTall = demands.transposedStores || demands.transposedBodies || demands.windowRows > 1 ||
                  !section.getOps<SumColumnsOp>().empty() || loadsTransposed();
    int64_t width = preferences.width.value_or(isTall ? 128 : 256);
    int64_t height =
        std::min(preferences.band.value_or((isLong ? 16 : 64) * (isTall ? 2 : 1)), rowBound);
    prefetch =
        preferences.prefetch.value_or(isLong                                               ? 3
                                      : demands.transposedBodies || demands.windowRows > 1 ? 1
                                                                                           : 2);
    reversed = preferences.reversed.value_or(1);
    for (;;) {
      spreadColumns(width);
      spreadRows(height);
      section.setScheduleAttr(getSchedule());
      if (section.getSharedBytes() <= target.sharedBytes)
        break;
      if (prefetch > 1)
        --prefetch;
      else if (height > kPatchRows)
        height /= 2;
      else if (width > kVector)
        width /= 2;
      else
        return failure();
    }
    occupancy = preferences.occupancy.value_or(chooseOccupancy(target));
    section.setScheduleAttr(getSchedule());
    return success();
  }

private:
  ScheduleAttr getSchedule() {
    return ScheduleAttr::get(section.getContext(), band, run, runs, lanes, groups, rows, prefetch,
                             occupancy, handover, reversed);
  }

  bool loadsTransposed() {
    return llvm::any_of(section.getOps<LoadOp>(),
                        [](LoadOp load) { return load.getColumnStride() > 1; });
  }

  void spreadColumns(int64_t width) {
    int64_t segment = demands.segment;
    width = std::max(ceilPowerOfTwo(std::min(width, demands.columns)), kVector);
    width = std::max(width, std::min(demands.windowColumns, ceilPowerOfTwo(demands.columns)));
    runs = 1;
    if (demands.hasLongSegment()) {
      run = segment;
      for (lanes = std::min(chooseTeamSize(segment, preferences), threads); threads % lanes != 0;)
        lanes += kWarp;
    } else if (!segment ||
               (!demands.sumsSegments && segment >= kVector && llvm::isPowerOf2_64(segment))) {
      run = std::max(width, segment);
      lanes = floorPowerOfTwo(preferences.lanes.value_or(chooseLanes()));
      lanes = std::gcd(std::min(lanes, run / kVector), threads);
    } else {
      run = segment;
      lanes = ceilPowerOfTwo(divideCeilSigned(segment, kVector));
      runs = std::gcd(std::max<int64_t>(width / kVector / lanes, 1), threads / lanes);
    }
    groups = threads / (lanes * runs);
  }

  /// With few lanes, a thread holds both of a pair, and more of each window.
  int64_t chooseLanes() {
    int64_t vectors = demands.windowColumns == 128 && demands.windowRows == 1 ? 2 : 1;
    for (PairOp pair : section.getOps<PairOp>())
      if (pair.getDistance() >= kVector)
        vectors = std::clamp<int64_t>(run / int64_t(pair.getDistance()), vectors, 4);
    return run / kVector / vectors;
  }

  /// The bytes that a thread loads for each of its rows.
  int64_t getRowBytes() {
    int64_t bytes = 0;
    for (LoadOp load : section.getOps<LoadOp>())
      if (load.getType().getVariation() == Variation::Full)
        bytes += getPackedBytes(load.getBuffer().getType().getElementType(), kVector);
    return bytes * divideCeilSigned(run, lanes * kVector);
  }

  void spreadRows(int64_t height) {
    int64_t vectors = divideCeilSigned(run, lanes * kVector);
    rows = preferences.rows.value_or(
        vectors == 1 && (getRowBytes() <= 32 || demands.hasLongSegment()) ? 2 : 1);
    rows = floorPowerOfTwo(std::min(rows, ceilPowerOfTwo(height) / groups));
    rows = std::max(rows, demands.windowRows / groups);
    int64_t unit = std::lcm(groups * rows, demands.transposedBodies   ? kBodyRows
                                           : demands.transposedStores ? kPatchRows
                                                                      : 1);
    if (loadsTransposed())
      unit = std::lcm(unit, kVector);
    band = roundUp(height, unit);
    bool takesAWave = demands.segment == demands.columns && demands.segment > kSharedRow &&
                      demands.transposedStores;
    handover = takesAWave ? std::min({preferences.handover.value_or(8), band, threads}) : 0;
  }

  /// As many blocks as shared memory allows, while each thread keeps the registers that it needs.
  int64_t chooseOccupancy(const Target &target) {
    constexpr int64_t kRegisterFile = 64 << 10, kMostThreads = 1024;
    if (section.getColumns() == 1)
      return kMostThreads / threads;
    int64_t held = rows * divideCeilSigned(run, lanes * kVector);
    int64_t registers = demands.hasLongSegment() || held > 4 ? 128
                        : held > 2 || demands.segment        ? 80
                                                             : 64;
    int64_t bySharedMemory = target.sharedBytes / std::max<int64_t>(section.getSharedBytes(), 1);
    return std::max<int64_t>(std::min(kRegisterFile / (registers * threads), bySharedMemory), 1);
  }

  SectionOp section;
  Demands demands;
  int64_t threads;
  const Preferences &preferences;
  int64_t band = 0, run = 0, runs = 1, lanes = 0, groups = 0, rows = 1, prefetch = 0, occupancy = 1,
          handover = 0;
  bool reversed = false;
};

} // namespace

LogicalResult kernel::scheduleKernel(KernelOp kernel, const ProgramDims &dims, const Target &target,
                                     const Preferences &preferences, bool folds) {
  int64_t threads = chooseThreads(kernel, preferences);
  for (SectionOp section : kernel.getOps<SectionOp>()) {
    if (section.getSchedule())
      continue;
    SectionScheduler scheduler(section, threads, preferences);
    if (folds)
      scheduler.chooseForFold();
    else if (failed(scheduler.choose(dims.getBound(section.getRowCount()), target)))
      return section.emitError() << "a kernel needs " << section.getSharedBytes()
                                 << " bytes of shared memory, and " << target.name << " has "
                                 << target.sharedBytes << "; use narrower norms or heads";
  }
  return success();
}
