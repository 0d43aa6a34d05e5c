#include "ScheduleConstraints.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

ScheduleConstraints ScheduleConstraints::of(TileProgramOp tileProgram) {
  ScheduleConstraints constraints{int64_t(tileProgram.getColumns()),
                                  int64_t(tileProgram.getSegment().value_or(0))};
  tileProgram.walk([&](Operation *op) {
    auto store = dyn_cast<StoreOp>(op);
    constraints.reducesRows |= isa<RowReduceOp, StorePerRowOp>(op);
    constraints.canRunInChunks &=
        op == tileProgram ? !tileProgram.getGroups() : kernel::canRunInChunks(op);
    constraints.accumulators += isa<AtomicAmaxOp, ColumnReduceOp>(op);
    if (auto load = dyn_cast<LoadOp>(op); load && load.getType().variesByColumn()) {
      HeldValues::Key key(load.getBuffer(), load.getOffset());
      if (load.getType().variesByRow())
        constraints.held.matrices[key] =
            getElementBytes(load.getBuffer().getType().getElementType());
      else
        constraints.held.vectors.insert(key);
    }
    if (auto reduce = dyn_cast<ColumnReduceOp>(op); reduce && !reduce.isTotal())
      constraints.held.vectors.insert({reduce.getBuffer(), reduce.getOffset()});
    constraints.transposedStores += store && store.getTransposed();
    constraints.transposedBodies += isa<TransposedOp>(op);
    auto max = dyn_cast<BlockAmaxOp>(op);
    if (!max)
      return;
    bool isTransposed = max->getParentOp() != tileProgram;
    constraints.blockRows =
        std::max<int64_t>(constraints.blockRows, isTransposed ? 1 : max.getRows());
    constraints.blockColumns = std::max<int64_t>(constraints.blockColumns,
                                                 isTransposed ? max.getRows() : max.getColumns());
  });
  return constraints;
}

std::optional<ScheduleConstraints> ScheduleConstraints::combine(const ScheduleConstraints &a,
                                                                const ScheduleConstraints &b) {
  if (a.segment && b.segment && a.segment != b.segment)
    return std::nullopt;
  HeldValues held = a.held;
  held.add(b.held);
  return ScheduleConstraints{a.columns,
                             std::max(a.segment, b.segment),
                             a.reducesRows || b.reducesRows,
                             std::max(a.blockRows, b.blockRows),
                             std::max(a.blockColumns, b.blockColumns),
                             a.transposedStores + b.transposedStores,
                             a.transposedBodies + b.transposedBodies,
                             std::move(held),
                             a.canRunInChunks && b.canRunInChunks,
                             a.accumulators + b.accumulators};
}

bool ScheduleConstraints::exceedsRegisters() const {
  // Of a multiprocessor's 256 KiB. A norm's gradient, at 16 bytes a column, spills from 12,288.
  constexpr int64_t kMostHeldBytes = 176 << 10;
  // More inputs than that are mostly summed as they arrive.
  constexpr int64_t kMostLoadedBytes = 6, kFloatBytes = 4;
  int64_t loaded = llvm::sum_of(llvm::make_second_range(held.matrices), int64_t(0));
  // What is computed before a reduction and used after it takes one more number.
  int64_t bytes = std::min(loaded, kMostLoadedBytes) + (held.vectors.size() + 1) * kFloatBytes;
  return reducesRows && hasLongSegment() && segment * bytes > kMostHeldBytes;
}

StringRef ScheduleConstraints::whyIllegal(const Target &target) const {
  // For slots that a long segment does not fill, and for reductions.
  constexpr int64_t kReserve = 24 << 10;
  // A short segment takes a power of two of threads.
  auto slots = int64_t(llvm::PowerOf2Ceil(segment));
  // The least that is staged: 16 rows of codes, and 128 by 32 FP32 values.
  int64_t staged = transposedStores * 16 * std::max<int64_t>(segment, 128) +
                   transposedBodies * 128 * std::max<int64_t>({slots, blockColumns, 32}) * 4;
  if ((transposedBodies || blockRows > 1) && hasLongSegment())
    return "blocks down the columns need more whole rows than shared memory holds";
  // At 12,288 columns only 16 rows fit, and a norm with its cast reached 36% of a copy. As two
  // kernels they move half as many bytes again, at 90 to 94%.
  constexpr int64_t kLongestTransposedRow = 8192;
  if (staged + kReserve > target.sharedBytes ||
      (transposedStores && segment > kLongestTransposedRow))
    return "the rows to be transposed do not fit in shared memory";
  if (!canRunInChunks && exceedsRegisters())
    return "its rows are too long to stay in registers";
  if (!segment)
    return {};
  bool isWholeRow = segment == columns, holdsVectors = segment % ScheduleAttr::kVectorColumns == 0;
  bool holdsBlocks = segment % blockColumns == 0 || isWholeRow ||
                     (!reducesRows && holdsVectors && blockColumns % segment == 0);
  if (!holdsBlocks || blockRows > 1 || (transposedBodies && !holdsVectors && !isWholeRow))
    return "its blocks do not line up with the heads";
  return {};
}
