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
    if (auto load = dyn_cast<LoadOp>(op); load && load.getType().variesByColumn())
      constraints.heldBytes[{load.getBuffer(), load.getOffset()}] =
          load.getType().variesByRow()
              ? getElementBytes(load.getBuffer().getType().getElementType())
              : sizeof(float);
    if (auto reduce = dyn_cast<ColumnReduceOp>(op); reduce && !reduce.isTotal())
      constraints.heldBytes[{reduce.getBuffer(), reduce.getOffset()}] = sizeof(float);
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
  auto heldBytes = a.heldBytes;
  heldBytes.insert_range(b.heldBytes);
  return ScheduleConstraints{a.columns,
                             std::max(a.segment, b.segment),
                             a.reducesRows || b.reducesRows,
                             std::max(a.blockRows, b.blockRows),
                             std::max(a.blockColumns, b.blockColumns),
                             a.transposedStores + b.transposedStores,
                             a.transposedBodies + b.transposedBodies,
                             std::move(heldBytes),
                             a.canRunInChunks && b.canRunInChunks,
                             a.accumulators + b.accumulators};
}

bool ScheduleConstraints::exceedsRegisters() const {
  // Of a multiprocessor's 256 KiB. A norm's gradient, at 16 bytes a column, spills from 12,288.
  constexpr int64_t kMostHeldBytes = 176 << 10;
  // What is computed before a reduction and used after it takes one more number.
  int64_t bytes = llvm::sum_of(llvm::make_second_range(heldBytes), int64_t(sizeof(float)));
  return reducesRows && hasLongSegment() && segment * bytes > kMostHeldBytes;
}

StringRef ScheduleConstraints::whyIllegal(const Target &target) const {
  // For slots that a long segment does not fill, and for reductions.
  constexpr int64_t kReserve = 24 << 10;
  // A short segment takes a power of two of lanes.
  auto slots = int64_t(llvm::PowerOf2Ceil(segment));
  // The least that is staged: 16 rows of codes, and 128 by 32 FP32 values.
  int64_t staged = transposedStores * 16 * std::max<int64_t>(segment, 128) +
                   transposedBodies * 128 * std::max<int64_t>({slots, blockColumns, 32}) * 4;
  if ((transposedBodies || blockRows > 1) && hasLongSegment())
    return "blocks down the columns need more whole rows than shared memory holds";
  if (staged + kReserve > target.sharedBytes)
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
