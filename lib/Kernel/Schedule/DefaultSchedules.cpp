// The shares below are of a copy's 4.23 TB/s on an H200, for the kernels of `make bench` that move
// over 100 MB; see docs/performance.md. Tuning the schedules and GEMMs of a Llama block gains 0.4%.

#include "DefaultSchedules.h"

#include "ScheduleConstraints.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

static constexpr int64_t kVector = ScheduleAttr::kVectorColumns;

namespace {

struct Choice {
  int64_t threads, width, tileRows;
  /// Each thread holds `rows` by `vectors` vectors.
  int64_t rowsPerThread, vectors;
  int64_t prefetch, registers;
};

/// What the choices go by.
struct Traits : ScheduleConstraints {
  explicit Traits(TileProgramOp tileProgram)
      : ScheduleConstraints(ScheduleConstraints::of(tileProgram)) {
    for (LoadOp load : tileProgram.getOps<LoadOp>()) {
      if (load.getType().getVariation() == Variation::Full && !load.getColumnMap())
        loadedBits += load.getBuffer().getType().getElementType().getIntOrFloatBitWidth();
      isTall |= load.getColumnStride() > 1;
      gathers |= bool(load.getSources());
    }
    for (TileRotateHalfOp rotate : tileProgram.getOps<TileRotateHalfOp>())
      pairDistance = int64_t(rotate.getDistance());
    for (BlockAmaxOp max : tileProgram.getOps<BlockAmaxOp>())
      blocksDownColumns |= max.getColumns() == 1;
    reducesColumns = !tileProgram.getOps<ColumnReduceOp>().empty();
    stores = !tileProgram.getOps<StoreOp>().empty();
    isTall |= transposedStores || transposedBodies || reducesColumns;
  }

  int64_t loadedBits = 0, pairDistance = 0;
  bool reducesColumns = false, stores = false, gathers = false, blocksDownColumns = false;
  /// Whether it gains from a taller tile: longer runs down a column, or fewer partial sums.
  bool isTall = false;
};

} // namespace

/// More vectors for each thread make a row's sums cheaper, as long as the registers hold them.
/// A norm with its cast reaches 72 to 75% under `delayed`, a softmax 90% and its gradient 98%.
static Choice chooseForLongRows(const Traits &traits) {
  Choice choice{.threads = 256,
                .width = traits.segment,
                .tileRows = traits.isTall ? 32 : 16,
                .rowsPerThread = 1,
                .vectors = 2,
                .prefetch = 3,
                .registers = 128};
  if (traits.segment <= 1024)
    choice.vectors = 1;
  // The tile then takes a multiprocessor's whole shared memory, so one CTA needs all its threads.
  if (traits.transposedStores && traits.segment > 2048) {
    choice.threads = 512;
    choice.vectors = traits.loadedBits <= 16 && !traits.reducesColumns ? 4 : 2;
  }
  if (choice.vectors == 1 ||
      (choice.vectors == 2 && !traits.reducesColumns && traits.segment <= 4096))
    choice.rowsPerThread = 2;
  return choice;
}

/// A thread holds both of each pair, in as many heads as it can: they share sines and cosines.
/// The block-scaled casts after RoPE's gradient reach 74 to 77%.
static Choice chooseForPairs(const Traits &traits, std::optional<int64_t> width) {
  int64_t vectors = traits.stores ? 4 : 8;
  Choice choice{.threads = 256,
                .width = std::clamp<int64_t>(vectors * traits.pairDistance, 128, 512),
                .tileRows = 64,
                .rowsPerThread = 1,
                .vectors = vectors,
                .prefetch = 2,
                .registers = 80};
  if (traits.transposedBodies)
    choice = {.threads = 256,
              .width = 128,
              .tileRows = 128,
              .rowsPerThread = 1,
              .vectors = vectors,
              .prefetch = 1,
              .registers = 64};
  else if (!traits.stores)
    choice = {.threads = 256,
              .width = choice.width,
              .tileRows = 32,
              .rowsPerThread = 1,
              .vectors = vectors,
              .prefetch = 0,
              .registers = 128};
  else if (traits.transposedStores)
    choice.threads = 128;
  choice.vectors =
      std::clamp<int64_t>(width.value_or(choice.width) / traits.pairDistance, 1, vectors);
  return choice;
}

static Choice choose(const Traits &traits, std::optional<int64_t> width) {
  // Nothing is prefetched, so several CTAs hide one another's loads. A cross-entropy reaches 87%.
  // Larger CTAs leave fewer rows in L2 between passes: a norm's gradient over 16,384 columns
  // reaches 74% with 512 threads, and 64% with 256.
  if (traits.runsInChunks())
    return {.threads = traits.loadedBits <= 16 ? 256 : 512,
            .width = traits.loadedBits <= 16 ? 8192 : 4096,
            .tileRows = 1,
            .rowsPerThread = 1,
            .vectors = 1,
            .prefetch = 0,
            .registers = 64};
  if (traits.hasLongSegment())
    return chooseForLongRows(traits);
  if (traits.pairDistance >= kVector && !traits.reducesRows)
    return chooseForPairs(traits, width);
  // The more rows of a block a thread holds, the fewer threads work out its scale. Grouped
  // requantization reaches 82 to 84%, and 86 to 87% if it also stores the BF16 values.
  if (traits.blocksDownColumns && traits.loadedBits <= 16)
    return {.threads = 128,
            .width = 256,
            .tileRows = 128,
            .rowsPerThread = 8,
            .vectors = 1,
            .prefetch = 2,
            .registers = traits.loadedBits > 8 ? 128 : 96};
  // After a wider producer, that many rows spilled.
  if (traits.blocksDownColumns && traits.loadedBits <= 32)
    return {.threads = 128,
            .width = 128,
            .tileRows = 128,
            .rowsPerThread = 4,
            .vectors = 1,
            .prefetch = 2,
            .registers = 128};
  if (traits.blocksDownColumns)
    return {.threads = 128,
            .width = 64,
            .tileRows = 128,
            .rowsPerThread = 2,
            .vectors = 1,
            .prefetch = 2,
            .registers = 128};
  if (traits.blockRows > 16)
    return {.threads = 256,
            .width = 128,
            .tileRows = 128,
            .rowsPerThread = 8,
            .vectors = 1,
            .prefetch = 0,
            .registers = 128};
  // A gather waits for its sources before each load, so it asks for the whole tile at once. The
  // slowest kernels that gather tokens reach 55 to 70%.
  if (traits.blockColumns == 128 && traits.loadedBits <= 16 && traits.gathers)
    return {.threads = 256,
            .width = 128,
            .tileRows = 128,
            .rowsPerThread = 4,
            .vectors = 2,
            .prefetch = 0,
            .registers = 64};
  // A block's scale costs the same however many of its elements a thread holds. The kernels of
  // `block` reach 74 to 100%.
  if (traits.blockColumns == 128 && traits.loadedBits <= 16)
    return {.threads = 256,
            .width = 128,
            .tileRows = 128,
            .rowsPerThread = 2,
            .vectors = 2,
            .prefetch = 1,
            .registers = 80};
  if (traits.blockColumns == 128)
    return {.threads = 256,
            .width = 128,
            .tileRows = 128,
            .rowsPerThread = 1,
            .vectors = 2,
            .prefetch = 2,
            .registers = 80};
  // With so many inputs, a deeper prefetch costs a third of the CTAs their shared memory. AdamW
  // with its cast reaches 90%, and 72% with a prefetch of 2.
  if (traits.loadedBits > 96)
    return {.threads = 256,
            .width = traits.isTall ? 128 : 256,
            .tileRows = 32,
            .rowsPerThread = 1,
            .vectors = 1,
            .prefetch = 1,
            .registers = 64};
  // For heads, this halves the shuffles, and gives a thread both of each of RoPE's pairs. A norm of
  // whole rows is left out: it must sum in one order whether or not its cast is transposed.
  if (traits.reducesRows && traits.segment >= 64 && llvm::isPowerOf2_64(traits.segment) &&
      traits.segment < traits.columns && traits.loadedBits <= 16 && !traits.isTall)
    return {.threads = 256,
            .width = 256,
            .tileRows = 64,
            .rowsPerThread = 1,
            .vectors = 2,
            .prefetch = 3,
            .registers = 80};
  // The kernels of `delayed` reach 72 to 96%, and those of `current` 80 to 105%.
  int64_t rowsPerThread = traits.loadedBits <= 32 ? 2 : 1, registers = traits.segment ? 80 : 64;
  // A CTA that gathers waits for three loads in turn, and more CTAs hide that: 66% against 58%.
  if (traits.isTall)
    return {.threads = traits.gathers && !traits.transposedBodies ? 128 : 256,
            .width = 128,
            .tileRows = 128,
            .rowsPerThread = rowsPerThread,
            .vectors = 1,
            .prefetch = traits.transposedBodies ? 1 : 2,
            .registers = registers};
  return {.threads = 256,
          .width = 256,
          .tileRows = 64,
          .rowsPerThread = rowsPerThread,
          .vectors = 1,
          .prefetch = 2,
          .registers = registers};
}

Preferences kernel::completePreferences(TileProgramOp tileProgram, Preferences given) {
  constexpr int64_t kRegisterFile = 64 << 10, kMostThreadsPerRow = 512;
  Traits traits(tileProgram);
  Choice choice = choose(traits, given.width);
  // AdamW with BF16 state and its cast takes 2 to 4% less time than with 128 rows, or than with 32
  // for small weights.
  if (traits.loadedBits >= 64 && traits.transposedStores && !traits.segment &&
      !tileProgram->getParentOfType<KernelOp>().getMainloop())
    choice.tileRows = std::min<int64_t>(choice.tileRows, std::max<int64_t>(traits.blockRows, 64));
  auto fill = [](std::optional<int64_t> &setting, int64_t value) {
    setting = setting.value_or(value);
  };
  fill(given.threads, choice.threads);
  fill(given.width, choice.width);
  fill(given.tileRows, choice.tileRows);
  fill(given.rowsPerThread, choice.rowsPerThread);
  fill(given.prefetch, choice.prefetch);
  int64_t segmentColumns =
      traits.hasLongSegment()
          ? traits.segment
          : std::max(std::min(*given.width, int64_t(llvm::PowerOf2Ceil(traits.columns))),
                     traits.segment);
  fill(given.threadsPerRow,
       std::min(llvm::divideCeilSigned(segmentColumns, choice.vectors * kVector),
                kMostThreadsPerRow));
  fill(given.occupancy, std::max<int64_t>(kRegisterFile / (choice.registers * *given.threads), 1));
  return given;
}
