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
      if (load.getType().getVariation() == Variation::Full)
        loadedBits += load.getBuffer().getType().getElementType().getIntOrFloatBitWidth();
      isTall |= load.getColumnStride() > 1;
      gathers |= bool(load.getSources());
    }
    for (RotateHalfOp rotate : tileProgram.getOps<RotateHalfOp>())
      pairDistance = int64_t(rotate.getDistance());
    for (BlockAmaxOp max : tileProgram.getOps<BlockAmaxOp>())
      blocksDownColumns |= max.getColumns() == 1;
    sumsColumns = !tileProgram.getOps<SumColumnsOp>().empty();
    stores = !tileProgram.getOps<StoreOp>().empty();
    isTall |= transposedStores || transposedBodies || sumsColumns;
  }

  int64_t loadedBits = 0, pairDistance = 0;
  bool sumsColumns = false, stores = false, gathers = false, blocksDownColumns = false;
  /// Whether it gains from a taller tile: longer runs down a column, or fewer partial sums.
  bool isTall = false;
};

} // namespace

/// More vectors for each thread make a row's sums cheaper, as long as the registers hold them.
static Choice chooseForLongRows(const Traits &traits) {
  Choice choice{256, traits.segment, traits.isTall ? 32 : 16, 1, 2, 3, 128};
  if (traits.segment <= 1024)
    choice.vectors = 1;
  // The tile then takes a multiprocessor's whole shared memory, so one CTA needs all its threads.
  if (traits.transposedStores && traits.segment > 2048) {
    choice.threads = 512;
    choice.vectors = traits.loadedBits <= 16 && !traits.sumsColumns ? 4 : 2;
  }
  if (choice.vectors == 1 || (choice.vectors == 2 && !traits.sumsColumns && traits.segment <= 4096))
    choice.rowsPerThread = 2;
  return choice;
}

/// A thread holds both of each pair, in as many heads as it can: they share sines and cosines.
static Choice chooseForPairs(const Traits &traits, std::optional<int64_t> width) {
  int64_t vectors = traits.stores ? 4 : 8;
  Choice choice{
      256, std::clamp<int64_t>(vectors * traits.pairDistance, 128, 512), 64, 1, vectors, 2, 80};
  if (traits.transposedBodies)
    choice = {256, 128, 128, 1, vectors, 1, 64};
  else if (!traits.stores)
    choice = {256, choice.width, 32, 1, vectors, 0, 128};
  else if (traits.transposedStores)
    choice.threads = 128;
  choice.vectors =
      std::clamp<int64_t>(width.value_or(choice.width) / traits.pairDistance, 1, vectors);
  return choice;
}

static Choice choose(const Traits &traits, std::optional<int64_t> width) {
  if (traits.hasLongSegment())
    return chooseForLongRows(traits);
  if (traits.pairDistance >= kVector && !traits.sumsSegments)
    return chooseForPairs(traits, width);
  // The more rows of a block a thread holds, the fewer threads work out its scale.
  if (traits.blocksDownColumns && traits.loadedBits <= 16)
    return {128, 256, 128, 8, 1, 2, traits.loadedBits > 8 ? 128 : 96};
  if (traits.blocksDownColumns)
    return traits.loadedBits <= 32 ? Choice{128, 128, 128, 4, 1, 2, 128}
                                   : Choice{128, 64, 128, 2, 1, 2, 128};
  if (traits.blockRows > 16)
    return {256, 128, 128, 8, 1, 0, 128};
  // A gather waits for its sources before each load, so it asks for the whole tile at once.
  if (traits.blockColumns == 128 && traits.loadedBits <= 16 && traits.gathers)
    return {256, 128, 128, 4, 2, 0, 64};
  // A block's scale costs the same however many of its elements a thread holds.
  if (traits.blockColumns == 128 && traits.loadedBits <= 16)
    return {256, 128, 128, 2, 2, 1, 80};
  if (traits.blockColumns == 128)
    return {256, 128, 128, 1, 2, 2, 80};
  int64_t rowsPerThread = traits.loadedBits <= 32 ? 2 : 1, registers = traits.segment ? 80 : 64;
  if (traits.isTall)
    return {256, 128, 128, rowsPerThread, 1, traits.transposedBodies ? 1 : 2, registers};
  return {256, 256, 64, rowsPerThread, 1, 2, registers};
}

Preferences kernel::completePreferences(TileProgramOp tileProgram, Preferences given) {
  constexpr int64_t kRegisterFile = 64 << 10, kMostThreadsPerRow = 512;
  Traits traits(tileProgram);
  Choice choice = choose(traits, given.width);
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
