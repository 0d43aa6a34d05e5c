// Sections over groups of rows. The table's sizes mirror the device library's groups.cuh.

#include "dialects/kernel/Ops.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

AffineExpr kernel::getMostTiles(AffineExpr rows, int64_t groups, bool gaps) {
  return rows.ceilDiv(kGroupTileRows) + (gaps ? 2 * groups : groups);
}

void SectionOp::setGrouping(int64_t groups, Value table, bool gaps) {
  setGroups(groups);
  getTableMutable().clear();
  if (table)
    getTableMutable().assign(table);
  setGaps(table && gaps);
}

AffineExpr SectionOp::getGridRows() {
  if (!getGroups())
    return getRowCount();
  auto groups = int64_t(*getGroups());
  AffineExpr tiles = getTable() ? getMostTiles(getRowCount(), groups, getGaps())
                                : getRowCount().floorDiv(groups).ceilDiv(kGroupTileRows) * groups;
  return tiles * kGroupTileRows;
}

bool kernel::isGrouped(Operation *primitive) {
  return TypeSwitch<Operation *, bool>(primitive)
      .Case<LoadOp, StoreOp, LoadWindowsOp, StoreWindowsOp, RandomOp>(
          [](auto op) { return op.getGrouped(); })
      .Default(false);
}

int64_t kernel::getGroupStride(Operation *primitive) {
  return TypeSwitch<Operation *, int64_t>(primitive)
      .Case<LoadOp, StoreScalarOp, RaiseMaxOp, RehearseOp, SumColumnsOp>(
          [](auto op) { return int64_t(op.getGroupStride()); })
      .Default(int64_t(0));
}

/// Whether a primitive counts on bands that start at multiples of their height in its memory.
static bool needsAlignedBands(Operation *primitive) {
  if (isa<TransposedOp>(primitive->getParentOp()))
    return isa<StoreOp, LoadWindowsOp, StoreWindowsOp, RandomOp>(primitive);
  return TypeSwitch<Operation *, bool>(primitive)
      .Case([](LoadOp load) { return load.getColumnStride() > 1; })
      .Case([](StoreOp store) { return store.getTransposed(); })
      .Case<LoadWindowsOp, StoreWindowsOp>([](auto op) { return op.getWindows().getRows() > 1; })
      .Case<SumColumnsOp, StoreScalarOp>([](auto) { return true; })
      .Default(false);
}

bool kernel::canRunInGroups(SectionOp section) {
  return !section.getGroups() && llvm::none_of(*section.getBody(), [](Operation &op) {
    auto max = dyn_cast<WindowMaxOp>(op);
    return needsAlignedBands(&op) || isa<TransposedOp>(op) || (max && max.getRows() > 1);
  });
}

static LogicalResult verifyPrimitive(SectionOp section, Operation *op) {
  bool followsGroups = isGrouped(op) || getGroupStride(op) != 0;
  if (followsGroups && !section.getGroups())
    return op->emitOpError("follows groups, which its section does not have");
  if (!followsGroups && section.getGroups() && needsAlignedBands(op))
    return op->emitOpError("must be `grouped`, or have a `group_stride`, in a section with groups");
  if (followsGroups && isa<SumColumnsOp>(op) && !section.getTable())
    return op->emitOpError("sums groups, which needs a table");
  return success();
}

LogicalResult kernel::verifyGroups(SectionOp section) {
  if ((section.getTable() && !section.getGroups()) || (section.getGaps() && !section.getTable()))
    return section.emitOpError("needs groups for a table, and a table for gaps"); // C5
  ScheduleAttr schedule = section.getScheduleAttr();
  if (section.getGroups() && schedule &&
      (!schedule.getBand() || kGroupTileRows % schedule.getBand() != 0))
    return section.emitOpError() << "has groups, so its band must divide " << kGroupTileRows;
  WalkResult result = section.getBody()->walk( // C6
      [&](Operation *op) { return WalkResult(verifyPrimitive(section, op)); });
  return failure(result.wasInterrupted());
}
