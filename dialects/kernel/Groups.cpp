// Tile programs over groups of rows. The table's sizes mirror the device library's groups.cuh.

#include "dialects/kernel/Ops.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

AffineExpr kernel::getMostTiles(AffineExpr rows, int64_t groups, bool gaps) {
  return rows.ceilDiv(kGroupTileRows) + (gaps ? 2 * groups : groups);
}

void TileProgramOp::setGrouping(int64_t groups, Value table, bool gaps) {
  setGroups(groups);
  getTableMutable().clear();
  if (table)
    getTableMutable().assign(table);
  setGaps(table && gaps);
}

AffineExpr TileProgramOp::getGridRows() {
  if (!getGroups())
    return getRowCount();
  auto groups = int64_t(*getGroups());
  AffineExpr tiles = getTable() ? getMostTiles(getRowCount(), groups, getGaps())
                                : getRowCount().floorDiv(groups).ceilDiv(kGroupTileRows) * groups;
  return tiles * kGroupTileRows;
}

bool kernel::isGrouped(Operation *primitive) {
  return TypeSwitch<Operation *, bool>(primitive)
      .Case<LoadOp, StoreOp, LoadScalesOp, StoreScalesOp, RandomOp>(
          [](auto op) { return op.getGrouped(); })
      .Default(false);
}

int64_t kernel::getGroupStride(Operation *primitive) {
  return TypeSwitch<Operation *, int64_t>(primitive)
      .Case<LoadOp, StoreScalarOp, AtomicAmaxOp, RehearseOp, ColumnReduceOp>(
          [](auto op) { return int64_t(op.getGroupStride()); })
      .Default(int64_t(0));
}

/// Whether a primitive counts on row tiles that start at multiples of their height in its memory.
static bool needsAlignedRowTiles(Operation *primitive) {
  if (isa<TransposedOp>(primitive->getParentOp()))
    return isa<StoreOp, LoadScalesOp, StoreScalesOp, RandomOp>(primitive);
  return TypeSwitch<Operation *, bool>(primitive)
      .Case([](LoadOp load) { return load.getColumnStride() > 1; })
      .Case([](StoreOp store) { return store.getTransposed(); })
      .Case<LoadScalesOp, StoreScalesOp>([](auto op) { return op.getScaleArray().getRows() > 1; })
      .Case<ColumnReduceOp, StoreScalarOp>([](auto) { return true; })
      .Default(false);
}

bool kernel::canRunInGroups(TileProgramOp tileProgram) {
  return !tileProgram.getGroups() && llvm::none_of(*tileProgram.getBody(), [](Operation &op) {
    auto max = dyn_cast<BlockAmaxOp>(op);
    return needsAlignedRowTiles(&op) || isa<TransposedOp>(op) || (max && max.getRows() > 1);
  });
}

static LogicalResult verifyPrimitive(TileProgramOp tileProgram, Operation *op) {
  bool followsGroups = isGrouped(op) || getGroupStride(op) != 0;
  if (followsGroups && !tileProgram.getGroups())
    return op->emitOpError("follows groups, which its tile program does not have");
  if (!followsGroups && tileProgram.getGroups() && needsAlignedRowTiles(op))
    return op->emitOpError(
        "must be `grouped`, or have a `group_stride`, in a tile program with groups");
  if (followsGroups && isa<ColumnReduceOp>(op) && !tileProgram.getTable())
    return op->emitOpError("sums groups, which needs a table");
  return success();
}

LogicalResult kernel::verifyGroups(TileProgramOp tileProgram) {
  if ((tileProgram.getTable() && !tileProgram.getGroups()) ||
      (tileProgram.getGaps() && !tileProgram.getTable()))
    return tileProgram.emitOpError("needs groups for a table, and a table for gaps"); // C5
  ScheduleAttr schedule = tileProgram.getScheduleAttr();
  if (tileProgram.getGroups() && schedule &&
      (!schedule.getTileRows() || kGroupTileRows % schedule.getTileRows() != 0))
    return tileProgram.emitOpError()
           << "has groups, so its tile_rows must divide " << kGroupTileRows;
  WalkResult result = tileProgram.getBody()->walk( // C6
      [&](Operation *op) { return WalkResult(verifyPrimitive(tileProgram, op)); });
  return failure(result.wasInterrupted());
}
