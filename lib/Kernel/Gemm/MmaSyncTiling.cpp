#include "MmaSyncTiling.h"

#include "GemmTiling.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

static constexpr int64_t kColumns = 128, kDefaultRasterGroup = 1024;
static constexpr int64_t kMostStages = 4, kLeastStages = 3;

bool kernel::widensCodes(const Target &target) { return target.architecture / 10 == 10; }

/// Four warps read a third less from shared memory than eight. But they spill if they also hold
/// partial sums or widened FP4.
static int64_t chooseThreads(MainloopOp gemm, const Target &target) {
  bool holdsMore =
      widensCodes(target) ? gemm.hasBlockScales() : gemm.getSplit() && !gemm.hasByteScales();
  return holdsMore ? 256 : 128;
}

/// Schedules the tile programs with the tallest row tile, and takes the most stages, that fit in
/// `sharedBytes`.
static bool fit(KernelOp kernel, const ProgramDims &dims, const Target &target, int64_t sharedBytes,
                const GemmChoice &choice, const Preferences &preferences) {
  MainloopOp gemm = kernel.getMainloop();
  auto tilePrograms = kernel.getOps<TileProgramOp>();
  for (auto [tileRows, prefetch] : {std::pair{128, 4}, {128, 2}, {64, 2}, {64, 1}, {32, 1}}) {
    if (failed(scheduleEpilogue(kernel, dims, target, preferences, tileRows, prefetch)))
      return false;
    for (int64_t stages = choice.stages.value_or(kMostStages);
         stages >= choice.stages.value_or(kLeastStages); --stages) {
      gemm.setTilingAttr(TilingAttr::get(kernel.getContext(), kColumns, stages, /*cluster=*/1,
                                         choice.rasterGroup.value_or(kDefaultRasterGroup),
                                         *preferences.threads, /*registers=*/0));
      if (gemm.getSharedBytes() <= sharedBytes)
        return llvm::all_of(tilePrograms, [&](TileProgramOp tileProgram) {
          return tileProgram.getScheduleAttr().getThreads() == *preferences.threads &&
                 (tileProgram.getOps<AccumulatorOp>().empty() ||
                  gemm.whyIllegal(tileProgram).empty());
        });
    }
  }
  return false;
}

OwningOpRef<KernelOp> kernel::tileForMmaSync(KernelOp kernel, const ProgramDims &dims,
                                             const Target &target, const GemmChoice &choice,
                                             Preferences preferences) {
  if (choice.columns.value_or(kColumns) != kColumns || choice.cluster.value_or(1) != 1 ||
      choice.threads == 64)
    return nullptr;
  preferences.threads = choice.threads.value_or(chooseThreads(kernel.getMainloop(), target));
  bool hasPairs = false, hasSegments = false;
  for (TileProgramOp tileProgram : kernel.getOps<TileProgramOp>()) {
    hasPairs |= getAccumulatorColumns(tileProgram).size() > 1;
    hasSegments |= tileProgram.getSegment().has_value();
  }
  preferences.width = preferences.width.value_or(hasPairs ? kColumns / 2 : kColumns);
  preferences.rowsPerThread = preferences.rowsPerThread.value_or(hasSegments ? 1 : 2);

  // On an H200, a BF16 GEMM took 1.6 times as long in one CTA of eight warps as in two of four. The
  // driver keeps 1 KiB for each CTA. Two of eight warps have too few registers for block scales.
  int64_t half = (target.sharedBytes - 1024) / 2;
  bool isNarrow = preferences.threads == 128;
  OwningOpRef<KernelOp> tiled = kernel.clone();
  if ((isNarrow || !kernel.getMainloop().hasBlockScales()) &&
      fit(*tiled, dims, target, half, choice, preferences)) {
    tiled->setOccupancy(isNarrow ? 1 : 2);
    return tiled;
  }
  if (fit(*tiled, dims, target, target.sharedBytes, choice, preferences))
    return tiled;
  return nullptr;
}

bool kernel::gainsFromFusing(KernelOp tiled) {
  // On an H200, fusing SwiGLU and its gradient made experts 1% faster in BF16, and 0.5% slower
  // under `delayed`. Cards with slower memory should gain more. Block-scaled casts gain nothing
  // after wgmma, and have not been timed here.
  return !tiled.walk([](BlockAmaxOp) { return WalkResult::interrupt(); }).wasInterrupted();
}
