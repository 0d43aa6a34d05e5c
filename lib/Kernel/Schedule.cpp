#include "Schedule.h"

#include <numeric>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

static constexpr int64_t kWarp = 32;
static constexpr int64_t kVector = ScheduleAttr::kVectorColumns;
/// A transposed store writes this many rows of a column at once.
static constexpr int64_t kPatchRows = 16;

int64_t kernel::countTransposes(SectionOp section) {
  return llvm::count_if(section.getOps<StoreOp>(), [](StoreOp op) { return op.getTransposed(); });
}

bool kernel::canStage(int64_t segment, int64_t transposes, const Target &target) {
  // Room for slots that the segment does not fill, and for reductions.
  constexpr int64_t kReserve = 24 << 10;
  return transposes * kPatchRows * segment + kReserve <= target.sharedBytes;
}

/// The vectors of a segment that is too long for one warp to hold one each, or else 0.
static int64_t getLongSegmentVectors(SectionOp section) {
  int64_t vectors = llvm::divideCeil(section.getSegment().value_or(0), kVector);
  return vectors > kWarp ? vectors : 0;
}

/// The bytes that a section loads for each element.
static int64_t getLoadedBytes(SectionOp section) {
  int64_t bytes = 0;
  for (LoadOp load : section.getOps<LoadOp>())
    if (load.getType().getVariation() == Variation::Full)
      bytes += getElementBytes(load.getBuffer().getType().getElementType());
  return bytes;
}

/// The fewest whole warps that hold `vectors` in as few turns as `limit` lanes would.
static int64_t getLanesFor(int64_t vectors, int64_t limit) {
  return llvm::alignTo(llvm::divideCeil(vectors, llvm::divideCeil(vectors, limit)), kWarp);
}

static int64_t chooseThreads(KernelOp kernel, const Preferences &preferences) {
  int64_t longest = 0;
  for (Operation &part : *kernel.getBody()) {
    auto section = dyn_cast<SectionOp>(part);
    if (!section)
      return cast<RoutineOp>(part).getThreads();
    if (section.getSchedule())
      return section.getScheduleAttr().getThreads();
    longest = std::max(longest, getLongSegmentVectors(section));
  }
  int64_t wanted = preferences.threads.value_or(longest ? 512 : 256);
  wanted = std::clamp<int64_t>(llvm::alignDown(wanted, kWarp), kWarp, 1024);
  if (!longest)
    return wanted;
  int64_t limit =
      llvm::alignTo(llvm::divideCeil(preferences.width.value_or(1 << 20), kVector), kWarp);
  int64_t lanes = getLanesFor(longest, std::min(wanted, limit));
  return lanes * llvm::bit_floor(uint64_t(wanted / lanes));
}

namespace {

/// A schedule while it is being chosen.
struct Draft {
  int64_t band, run, runs = 1, lanes, groups, rows, prefetch, occupancy;
  bool reversed;

  ScheduleAttr get(MLIRContext *context) const {
    return ScheduleAttr::get(context, band, run, runs, lanes, groups, rows, prefetch, occupancy,
                             reversed);
  }
};

} // namespace

/// Sets the fields that share out the columns.
static void spreadColumns(Draft &draft, SectionOp section, int64_t threads, int64_t width) {
  int64_t columns = int64_t(section.getColumns());
  if (int64_t vectors = getLongSegmentVectors(section)) {
    draft.run = int64_t(*section.getSegment());
    draft.lanes = getLanesFor(
        vectors,
        std::min<int64_t>(threads, llvm::alignTo(llvm::divideCeil(width, kVector), kWarp)));
    while (threads % draft.lanes != 0)
      draft.lanes += kWarp;
  } else {
    int64_t across = llvm::PowerOf2Ceil(llvm::divideCeil(std::min(width, columns), kVector));
    across = std::gcd(across, threads);
    draft.lanes = across;
    draft.run = across * kVector;
    if (auto segment = section.getSegment()) {
      draft.run = int64_t(*segment);
      draft.lanes = llvm::PowerOf2Ceil(llvm::divideCeil(draft.run, kVector));
      draft.runs = std::max<int64_t>(across / draft.lanes, 1);
    }
  }
  draft.groups = threads / (draft.lanes * draft.runs);
}

static Draft draftFold(SectionOp section, int64_t threads) {
  Draft draft{.band = 0, .rows = 4, .prefetch = 0, .occupancy = 1, .reversed = false};
  spreadColumns(draft, section, threads, /*width=*/32);
  return draft;
}

static Draft draftSection(SectionOp section, int64_t threads, const ProgramDims &dims,
                          const Preferences &preferences) {
  bool isLong = getLongSegmentVectors(section) != 0, transposes = countTransposes(section) != 0;
  bool sums = !section.getOps<SumColumnsOp>().empty();
  Draft draft{};
  spreadColumns(draft, section, threads,
                preferences.width.value_or(isLong               ? 1 << 20
                                           : transposes || sums ? 128
                                                                : 256));

  // Enough bytes on their way to each thread to hide the latency of memory.
  int64_t vectors = llvm::divideCeil(draft.run, draft.lanes * kVector);
  int64_t rowBytes = std::max<int64_t>(getLoadedBytes(section), 2) * vectors * kVector;
  draft.rows = preferences.rows.value_or(llvm::bit_floor(std::max<uint64_t>(64 / rowBytes, 1)));
  draft.prefetch = preferences.prefetch.value_or(1);
  draft.occupancy = preferences.occupancy.value_or(isLong ? 1 : 2);
  draft.reversed = preferences.reversed.value_or(0);

  int64_t band = isLong ? (transposes || sums ? 32 : 8) : (transposes || sums ? 128 : 64);
  band = std::min(preferences.band.value_or(band), dims.getBound(section.getRowCount()));
  draft.rows = std::clamp<int64_t>(llvm::PowerOf2Ceil(band) / draft.groups, 1, draft.rows);
  draft.band =
      llvm::alignTo(band, std::lcm(draft.groups * draft.rows, transposes ? kPatchRows : 1));
  return draft;
}

static bool trySchedule(SectionOp section, const Draft &draft, const Target &target) {
  section.setScheduleAttr(draft.get(section.getContext()));
  return section.getSharedBytes() <= target.sharedBytes;
}

LogicalResult kernel::scheduleKernel(KernelOp kernel, const ProgramDims &dims, const Target &target,
                                     const Preferences &preferences, bool folds) {
  int64_t threads = chooseThreads(kernel, preferences);
  for (SectionOp section : kernel.getOps<SectionOp>()) {
    if (section.getSchedule())
      continue;
    Draft draft =
        folds ? draftFold(section, threads) : draftSection(section, threads, dims, preferences);
    int64_t unit = std::lcm(draft.groups * draft.rows, kPatchRows);
    while (!trySchedule(section, draft, target)) {
      if (draft.band <= unit)
        return section.emitError()
               << "a kernel needs " << section.getSharedBytes() << " bytes of shared memory, and "
               << target.name << " has " << target.sharedBytes << "; use narrower norms or heads";
      draft.band = llvm::alignTo(draft.band / 2, unit);
    }
  }
  return success();
}
