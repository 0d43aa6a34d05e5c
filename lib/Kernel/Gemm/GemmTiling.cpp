#include "GemmTiling.h"

#include "GemmCost.h"
#include "dialects/kernel/BulkStores.h"
#include "lib/Kernel/Schedule/ScheduleConstraints.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

/// Clusters of two made the Llama blocks 3% faster than none under `delayed`, and no faster under
/// `block`. Clusters of four fit only 120 of an H200's 132 multiprocessors.
static constexpr int64_t kDefaultCluster = 2;
static constexpr int64_t kDefaultRasterGroup = 2048, kMostStages = 6;

/// The registers that the math warps need, and those that are then left for the epilogue.
static std::pair<int64_t, int64_t> shareRegisters(MainloopOp gemm, int64_t columns,
                                                  int64_t threads) {
  int64_t teams = threads / 128, atLaunch = 512 / (teams + 3) / 8 * 8;
  int64_t math = columns / 2 + (gemm.getSplit() ? 80 : 32);
  if (gemm.getScaling() == Scaling::RowsByRows || (gemm.hasBlockScales() && gemm.getBias()))
    math += 16;
  else if (gemm.hasBlockScales() || (gemm.getSplit() && gemm.getBias()))
    math += 8;
  math = std::max(math, atLaunch);
  int64_t left = atLaunch * (teams + 3) - 2 * math, producer = 24;
  producer += (gemm.hasBlockScales() ? 8 : 0) + (gemm.getTable() ? 8 : 0);
  return {math, teams == 0 ? left : (left - producer) / teams / 8 * 8};
}

/// The registers with which a tile program does not spill, with one row at a time.
static int64_t estimateRegisters(TileProgramOp tileProgram) {
  if (isCopy(tileProgram))
    return 48;
  ScheduleConstraints constraints = ScheduleConstraints::of(tileProgram);
  if (constraints.transposedBodies)
    return 96 + 56 * constraints.transposedBodies;
  bool isLarge =
      constraints.segment || constraints.blockRows > 1 || countInstructions(tileProgram) > 40;
  return isLarge ? 120 : 64 + 8 * int64_t(countInstructions(tileProgram) > 25);
}

/// A row tile that is cut down to a small matrix must still divide the GEMM's tile.
static void roundTileRowsUp(TileProgramOp tileProgram) {
  ScheduleAttr old = tileProgram.getScheduleAttr();
  tileProgram.setScheduleAttr(
      ScheduleAttr::get(tileProgram.getContext(), int64_t(llvm::PowerOf2Ceil(old.getTileRows())),
                        old.getSegmentColumns(), old.getSegmentsPerCta(), old.getThreadsPerRow(),
                        old.getRowTeams(), old.getRowsPerThread(), old.getPrefetch(),
                        /*occupancy=*/1, /*reversed=*/false, /*chunks=*/1));
}

LogicalResult kernel::scheduleEpilogue(KernelOp kernel, const ProgramDims &dims,
                                       const Target &target, Preferences preferences,
                                       int64_t tileRows, int64_t prefetch) {
  preferences.tileRows = std::min(tileRows, preferences.tileRows.value_or(tileRows));
  preferences.prefetch = preferences.prefetch.value_or(prefetch);
  for (TileProgramOp tileProgram : kernel.getOps<TileProgramOp>())
    tileProgram.removeScheduleAttr();
  if (failed(scheduleKernel(kernel, dims, target, preferences, /*folds=*/false)))
    return failure();
  llvm::for_each(kernel.getOps<TileProgramOp>(), roundTileRowsUp);
  return success();
}

/// Schedules the tile programs with the tallest row tile that leaves room for the ring of stages.
/// With 256 columns, the product and three stages leave an epilogue 16 KiB of shared memory, which
/// is too little for the transposed copies of block-scaled casts.
static bool fit(KernelOp kernel, const ProgramDims &dims, const Target &target, int64_t columns,
                int64_t threads, const GemmChoice &choice, Preferences preferences) {
  MainloopOp gemm = kernel.getMainloop();
  auto [math, spare] = shareRegisters(gemm, columns, threads);
  auto tilePrograms = kernel.getOps<TileProgramOp>();
  if (llvm::any_of(tilePrograms, [&](TileProgramOp tileProgram) {
        return estimateRegisters(tileProgram) > spare;
      }))
    return false;
  preferences.threads = threads;
  bool hasPairs = llvm::any_of(tilePrograms, [](TileProgramOp tileProgram) {
    return getAccumulatorColumns(tileProgram).size() > 1;
  });
  bool onlyStores = llvm::all_of(tilePrograms, isCopy);
  preferences.width = preferences.width.value_or(hasPairs     ? columns / 2
                                                 : onlyStores ? columns
                                                              : 128);
  // The load of such an addition never runs, and is to get no shared memory.
  if (llvm::all_of(tilePrograms,
                   [](TileProgramOp each) { return BulkAddition::find(each).has_value(); }))
    preferences.prefetch = 1;
  bool hasSegments = llvm::any_of(
      tilePrograms, [](TileProgramOp tileProgram) { return tileProgram.getSegment().has_value(); });
  // Beside narrow tiles an epilogue waits for its own results, unless it has two rows in flight.
  // After a short sum it waits more for its loads, and with one row more of those fit: the
  // gradients of SwiGLU and GELU take 12% less time at 1024 terms, and 7% more at 4096.
  bool isShort = dims.getBound(gemm.getSizes().getResult(2)) <= 1024 &&
                 llvm::any_of(tilePrograms, loadsMatrix);
  bool takesTwoRows =
      spare >= 120 || (spare >= 80 && columns == 128 && !gemm.getTable() && !isShort);
  preferences.rowsPerThread =
      preferences.rowsPerThread.value_or(takesTwoRows && !hasSegments ? 2 : 1);

  for (auto [tileRows, prefetch] : {std::pair{128, 4}, {128, 1}, {64, 1}, {32, 1}}) {
    if (failed(scheduleEpilogue(kernel, dims, target, preferences, tileRows, prefetch)))
      return false;
    for (int64_t stages = choice.stages.value_or(kMostStages);
         stages >= choice.stages.value_or(columns == 128 ? 4 : 3); --stages) {
      gemm.setTilingAttr(TilingAttr::get(
          kernel.getContext(), columns, stages, choice.cluster.value_or(kDefaultCluster),
          choice.rasterGroup.value_or(kDefaultRasterGroup), threads, math));
      if (gemm.getSharedBytes() <= target.sharedBytes)
        return llvm::all_of(tilePrograms, [&](TileProgramOp tileProgram) {
          return tileProgram.getOps<AccumulatorOp>().empty() ||
                 gemm.whyIllegal(tileProgram).empty();
        });
    }
  }
  return false;
}

OwningOpRef<KernelOp> kernel::tileGemm(KernelOp kernel, const ProgramDims &dims,
                                       const Target &target, const GemmChoice &choice,
                                       const Preferences &preferences) {
  OwningOpRef<KernelOp> best;
  for (int64_t columns : {256, 128}) {
    for (int64_t threads : {64, 128, 256}) {
      if (choice.columns.value_or(columns) != columns ||
          choice.threads.value_or(threads) != threads)
        continue;
      OwningOpRef<KernelOp> candidate = kernel.clone();
      if (fit(*candidate, dims, target, columns, threads, choice, preferences) &&
          (!best || estimateCycles(*candidate, dims) < estimateCycles(*best, dims)))
        best = std::move(candidate);
    }
  }
  return best;
}
