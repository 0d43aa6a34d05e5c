#include "GemmCost.h"

#include "dialects/kernel/BulkStores.h"
#include "te/Target/Speeds.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;
using llvm::divideCeilSigned;
using speeds::kMultiprocessors;

static constexpr int64_t kTileRows = TilingAttr::kRows;
/// The plainer choice stays unless the other takes less than this share of its time.
static constexpr double kMargin = 0.99;

/// Of an ungrouped GEMM with as much work, if each group leaves half a tile empty.
static int64_t getBound(MainloopOp gemm, unsigned size, const ProgramDims &dims) {
  int64_t bound = dims.getBound(size ? gemm.getSizes().getResult(size) : gemm.getProductRows());
  auto groups = int64_t(gemm.getGroups());
  if (size == 0 && gemm.getGrouping() == Grouping::Rows)
    return bound + groups * kTileRows / 2;
  return size == 2 && gemm.getGrouping() == Grouping::K ? bound / groups + 1 : bound;
}

/// The cycles that a multiprocessor's tensor cores take for each element of the product.
static double getCyclesPerElement(MainloopOp gemm, const ProgramDims &dims) {
  constexpr double kBytesPerCycle = 4096;
  int64_t bytes = getBound(gemm, 2, dims) * getElementBytes(gemm.getA().getType().getElementType());
  return double(llvm::alignTo(bytes, TilingAttr::kStageKBytes)) / kBytesPerCycle;
}

bool kernel::isCopy(TileProgramOp tileProgram) {
  return llvm::all_of(*tileProgram.getBody(), llvm::IsaPred<AccumulatorOp, StoreOp>) ||
         BulkAddition::find(tileProgram);
}

double kernel::countInstructions(TileProgramOp tileProgram) {
  double count = 0;
  tileProgram.walk([&](Operation *op) {
    if (op->getNumResults() == 1 &&
        cast<TileType>(op->getResultTypes().front()).getVariation() != Variation::Full)
      return;
    count += TypeSwitch<Operation *, double>(op)
                 .Case([](ComputeOp compute) {
                   Function function = compute.getFunction();
                   if (llvm::is_contained({Function::Tanh, Function::Erf, Function::Div,
                                           Function::Sqrt, Function::Log, Function::Log1p,
                                           Function::Pow, Function::Sin, Function::Cos},
                                          function))
                     return 14;
                   return llvm::is_contained({Function::Exp, Function::Sigmoid, Function::QuickSin,
                                              Function::QuickCos, Function::QuickDiv,
                                              Function::QuickTanh},
                                             function)
                              ? 5
                              : 1;
                 })
                 .Case([](StoreOp store) { return store.getTransposed() ? 2 : 1; })
                 .Case([](RandomOp) { return 12; })
                 .Case<TileProgramOp, RehearseOp>([](auto) { return 0; })
                 .Default([](Operation *) { return 1.5; });
  });
  return count;
}

bool kernel::loadsMatrix(TileProgramOp tileProgram) {
  return llvm::any_of(tileProgram.getOps<LoadOp>(),
                      [](LoadOp load) { return load.getType().getVariation() == Variation::Full; });
}

/// In a tile that serves `width` of the tile program's columns.
static double countSteps(TileProgramOp tileProgram, int64_t width) {
  ScheduleAttr schedule = tileProgram.getScheduleAttr();
  return double(kTileRows * width) / double(schedule.getStepRows() * schedule.getSlots());
}

namespace {

/// How near to the tensor cores' rate a loop over the sum runs.
struct Efficiency {
  double generated, library;
};

} // namespace

/// The shares are of the cycles in which a generated GEMM kept an H200's tensor cores busy, by the
/// multiprocessor's own counter and with handing tiles over included. docs/gemms.md compares the
/// speeds with cuBLASLt's.
static Efficiency getEfficiency(MainloopOp gemm) {
  // 64% at 14336 x 4096 x 8192. Each partial sum takes two operations, however they are overlapped.
  if (gemm.getScaling() == Scaling::RowsByRows)
    return {.generated = 0.63, .library = 0.59};
  // 89% at 8192 x 14336 x 4096. Each partial sum takes a multiply-add.
  if (gemm.getScaling() == Scaling::RowsByBlocks)
    return {.generated = 0.89, .library = 0.83};
  // At the same sizes, 94% with split accumulation and 97% without.
  if (gemm.getSplit())
    return {.generated = 0.98, .library = 0.93};
  return {.generated = 0.99, .library = 0.99};
}

static double getProductCycles(MainloopOp gemm, const ProgramDims &dims) {
  // This weighs most on short sums: a split GEMM of 16384 x 14336 x 512, which also waits for its
  // stores, keeps the tensor cores busy in only 68% of its cycles.
  constexpr double kHandOverPerColumn = 4;
  TilingAttr tiling = gemm.getTiling();
  double efficiency = getEfficiency(gemm).generated;
  if (tiling.getColumns() == 256) {
    // Without the split, only the layout with 64 threads has the registers for wide instructions.
    if (tiling.getThreads() > 64)
      efficiency *= (gemm.getSplit() ? 0.985 : 0.97) - (tiling.getThreads() > 128 ? 0.01 : 0);
  } else if (gemm.hasBlockScales()) {
    efficiency *= gemm.getScaling() == Scaling::RowsByRows ? 0.96 : 0.87;
  } else {
    // Narrow tiles load more for each product, and narrow instructions read shared memory more.
    efficiency *= gemm.getSplit() ? 0.96 : 0.945;
  }
  return double(tiling.getColumns()) *
         (kTileRows * getCyclesPerElement(gemm, dims) / efficiency + kHandOverPerColumn);
}

double kernel::estimateCycles(KernelOp tiled, const ProgramDims &dims) {
  // Beside the products a warp issues an instruction about every fourth cycle, and a second warp
  // for each scheduler adds less.
  constexpr double kCyclesPerInstruction = 3.6, kMemoryLatency = 1100, kLaunch = 4000;
  constexpr double kStoredPerCycle = 16;
  MainloopOp gemm = tiled.getMainloop();
  TilingAttr tiling = gemm.getTiling();
  // Two warps share their schedulers with the producer, and hide no latency.
  int64_t threads = tiling.getThreads();
  double usefulThreads = threads == 64 ? 44 : threads == 128 ? 128 : 210;
  // Each instruction also delays the math warps, most where they add up sums themselves. SwiGLU's
  // gradient, amax and cast took a split GEMM's share from 94% to 68%.
  constexpr double kMostDelay = 0.32;
  double delay = (gemm.getSplit() ? 1.8 : 0.4) / 128, product = getProductCycles(gemm, dims);

  int64_t down = tiling.getCluster() *
                 divideCeilSigned(getBound(gemm, 0, dims), tiling.getCluster() * kTileRows);
  int64_t tiles = 0;
  double total = 0, last = 0;
  for (TileProgramOp tileProgram : tiled.getOps<TileProgramOp>()) {
    auto parts = int64_t(getAccumulatorColumns(tileProgram).size());
    if (parts == 0)
      continue;
    int64_t width = tiling.getColumns() / parts;
    int64_t count = down * divideCeilSigned(int64_t(tileProgram.getColumns()), width);
    // A product that is only stored leaves by bulk copies.
    auto elements = double(kTileRows * width);
    double instructions = isCopy(tileProgram) ? 0 : countInstructions(tileProgram) * elements;
    double epilogue =
        std::max(instructions * kCyclesPerInstruction / usefulThreads, elements / kStoredPerCycle);
    if (!isCopy(tileProgram) && loadsMatrix(tileProgram))
      epilogue = std::max(
          epilogue, countSteps(tileProgram, width) * kMemoryLatency /
                        double(std::max<int64_t>(tileProgram.getScheduleAttr().getPrefetch(), 1)));
    total += double(count) *
             std::max(product + std::min(delay * instructions, kMostDelay * product), epilogue);
    tiles += count;
    last = std::max(last, epilogue);
  }
  return total / double(tiles) * double(divideCeilSigned(tiles, kMultiprocessors)) + last + kLaunch;
}

static double estimateLibraryCycles(MainloopOp gemm, const ProgramDims &dims) {
  constexpr double kLaunch = 6000, kStoring = 0.085;
  int64_t m = getBound(gemm, 0, dims), n = getBound(gemm, 1, dims);
  // cuBLASLt has enough tile sizes to fill its last wave, but only one for block scales.
  double elements = double(m) * double(n) / kMultiprocessors;
  if (gemm.hasBlockScales()) {
    int64_t tiles = divideCeilSigned(m, kTileRows) * divideCeilSigned(n, kTileRows);
    elements = double(divideCeilSigned(tiles, kMultiprocessors) * kTileRows * kTileRows);
  }
  // Its FP8 kernels do not hide their stores.
  return kLaunch + elements * (getCyclesPerElement(gemm, dims) / getEfficiency(gemm).library +
                               (gemm.getScaling() == Scaling::None ? 0 : kStoring));
}

/// Nothing smaller has been seen to gain from being generated or fused.
static bool isLargeEnough(MainloopOp gemm, const ProgramDims &dims) {
  constexpr double kLeastCycles = 8000;
  double elements = double(getBound(gemm, 0, dims)) * double(getBound(gemm, 1, dims));
  return elements / kMultiprocessors * getCyclesPerElement(gemm, dims) >= kLeastCycles;
}

bool kernel::beatsLibrary(KernelOp alone, const ProgramDims &dims) {
  MainloopOp gemm = alone.getMainloop();
  return isLargeEnough(gemm, dims) &&
         estimateCycles(alone, dims) < kMargin * estimateLibraryCycles(gemm, dims);
}

static int64_t countTiles(MainloopOp gemm, const ProgramDims &dims) {
  return divideCeilSigned(getBound(gemm, 0, dims), kTileRows) *
         divideCeilSigned(getBound(gemm, 1, dims), gemm.getTiling().getColumns());
}

bool kernel::sparesHost(KernelOp alone, const ProgramDims &dims) {
  // Beside an H200, each such call took the host 17 us, which is 30000 cycles. With fewer tiles,
  // cuBLASLt's smaller ones may matter.
  constexpr double kHostCycles = 30000;
  constexpr int64_t kLeastTiles = kMultiprocessors / 4;
  return countTiles(alone.getMainloop(), dims) >= kLeastTiles &&
         estimateCycles(alone, dims) <= kHostCycles;
}

bool kernel::suitsSideStream(KernelOp alone, const ProgramDims &dims) {
  // Outside these, cuBLASLt's smaller tiles and split sums may matter.
  constexpr int64_t kLeastTiles = kMultiprocessors / 4;
  constexpr double kMostCycles = 80000;
  MainloopOp gemm = alone.getMainloop();
  int64_t tiles = countTiles(gemm, dims);
  return gemm.getScaling() == Scaling::Tensor && isLargeEnough(gemm, dims) &&
         tiles >= kLeastTiles && tiles <= kMultiprocessors &&
         estimateCycles(alone, dims) <= kMostCycles;
}

bool kernel::isWorthFusing(KernelOp fused, KernelOp alone, KernelOp epilogue,
                           const ProgramDims &dims) {
  constexpr double kKernelLaunch = 1500, kBytesPerCycle = 2600;
  // A pass over logits is bound by these, at 54% of a copy.
  constexpr double kInstructionsPerCycle = 110 * kMultiprocessors;
  MainloopOp gemm = fused.getMainloop();
  // No epilogue with a block-scaled cast has been seen to gain.
  if (!isLargeEnough(gemm, dims) ||
      fused.walk([](BlockAmaxOp) { return WalkResult::interrupt(); }).wasInterrupted())
    return false;
  double apart = estimateCycles(alone, dims);
  if (gemm.getGrouping() == Grouping::None)
    apart = std::min(apart, estimateLibraryCycles(gemm, dims));
  double instructions = 0;
  for (TileProgramOp tileProgram : epilogue.getOps<TileProgramOp>())
    instructions += countInstructions(tileProgram) * double(tileProgram.getColumns()) *
                    double(dims.getBound(tileProgram.getRowCount()));
  apart += kKernelLaunch + std::max(double(epilogue.getBytesMoved(dims)) / kBytesPerCycle,
                                    instructions / kInstructionsPerCycle);
  return estimateCycles(fused, dims) < kMargin * apart;
}
