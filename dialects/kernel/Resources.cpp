// What a scheduled kernel needs of the GPU. The device library asserts at compile time that the
// shared memory granted here is enough.

#include "dialects/kernel/Annotations.h"
#include "dialects/kernel/Ops.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

static constexpr int64_t kWarpSize = 32;
static constexpr int64_t kFloatBytes = 4;
static constexpr int64_t kVector = ScheduleAttr::kVectorColumns;

ScheduleAttr kernel::getSchedule(Operation *primitive) {
  ScheduleAttr outer = primitive->getParentOfType<TileProgramOp>().getScheduleAttr();
  if (!isa<TransposedOp>(primitive->getParentOp()))
    return outer;
  // A thread takes one word of 16-bit elements from each staged row, and a warp all 32 banks.
  constexpr int64_t kThreadsPerRow = 8, kRowsPerThread = 2;
  return ScheduleAttr::get(outer.getContext(), /*tile_rows=*/0,
                           /*segment_columns=*/outer.getTileRows(), /*segments_per_cta=*/1,
                           kThreadsPerRow, outer.getThreads() / kThreadsPerRow, kRowsPerThread,
                           /*prefetch=*/0, outer.getOccupancy(),
                           /*reversed=*/false, /*chunks=*/1);
}

bool kernel::canRunInChunks(Operation *primitive) {
  if (isGrouped(primitive) || getGroupStride(primitive) != 0)
    return false;
  if (auto load = dyn_cast<LoadOp>(primitive))
    return load.getColumnStride() <= 1;
  if (auto store = dyn_cast<StoreOp>(primitive))
    return !store.getTransposed() && !store.getPadded();
  return isa<SplatOp, TableOp, ColumnIndexOp, RowIndexOp, RandomOp, CompareOp, ComputeOp, RoundOp,
             RowReduceOp, StorePerRowOp>(primitive);
}

DenseMap<Operation *, int64_t> kernel::getReductionDepths(TileProgramOp tileProgram) {
  DenseMap<Operation *, int64_t> depths;
  for (Operation &op : *tileProgram.getBody()) {
    int64_t depth = 0;
    for (Value operand : op.getOperands())
      if (Operation *producer = operand.getDefiningOp())
        depth = std::max(depth, depths.at(producer) + isa<RowReduceOp>(producer));
    depths[&op] = depth;
  }
  return depths;
}

bool TileProgramOp::hasAlignedVectors() {
  int64_t segmentColumns = getScheduleAttr().getSegmentColumns();
  return segmentColumns % kVector == 0 || segmentColumns >= int64_t(getColumns());
}

static Type getElement(TypedValue<BufferType> buffer) { return buffer.getType().getElementType(); }

LoadMethod kernel::getLoadMethod(LoadOp load) {
  if (load.getColumnMap())
    return LoadMethod::Mapped;
  if (load.getRowStride() == 0)
    return LoadMethod::Once;
  auto tileProgram = load->getParentOfType<TileProgramOp>();
  ScheduleAttr schedule = tileProgram.getScheduleAttr();
  unsigned bits = getElement(load.getBuffer()).getIntOrFloatBitWidth();
  constexpr int64_t kLargestTile = 32 << 10;
  if (bits <= 8 && load.getRowStride() == 1 && load.getColumnStride() > 1 &&
      schedule.getTileRows() &&
      (load.getOffset() | load.getColumnStride() | schedule.getTileRows()) % kVector == 0 &&
      schedule.getTileRows() * schedule.getSlots() <= kLargestTile)
    return LoadMethod::Transposed;
  bool isAligned =
      load.getColumnStride() == 1 && tileProgram.hasAlignedVectors() &&
      (load.getOffset() | load.getRowStride() | tileProgram.getColumns()) % kVector == 0;
  return schedule.getPrefetch() > 1 && isAligned && bits >= 8 ? LoadMethod::Async
                                                              : LoadMethod::Direct;
}

static int64_t getSharedBytes(LoadOp load, ScheduleAttr schedule) {
  Type element = getElement(load.getBuffer());
  switch (getLoadMethod(load)) {
  case LoadMethod::Async:
    return getPackedBytes(element,
                          schedule.getPrefetch() * schedule.getStepRows() * schedule.getSlots());
  case LoadMethod::Transposed:
    return getPackedBytes(element, schedule.getTileRows() * (schedule.getSlots() + 1));
  default:
    return 0;
  }
}

static int64_t getSharedBytes(TileRotateHalfOp rotate, ScheduleAttr schedule) {
  auto segment = int64_t(*cast<TileProgramOp>(rotate->getParentOp()).getSegment());
  auto distance = int64_t(rotate.getDistance());
  int64_t turn = schedule.getThreadsPerRow() * kVector;
  bool inThread = kVector % (2 * distance) == 0 || (distance % turn == 0 && segment % turn == 0);
  bool inWarp =
      distance % kVector == 0 && schedule.getThreadsPerRow() <= kWarpSize &&
      (turn % segment == 0 || (turn >= segment && schedule.getSegmentColumns() == segment));
  return inThread || inWarp ? 0 : schedule.getRowTeams() * schedule.getSlots() * kFloatBytes;
}

int64_t kernel::getSharedBytes(Operation *primitive) {
  ScheduleAttr schedule = getSchedule(primitive);
  int64_t warps = schedule.getThreads() / kWarpSize, slots = schedule.getSlots();
  // Exchanges have two sets, used in turn, so that one barrier a step is enough.
  int64_t bytes =
      TypeSwitch<Operation *, int64_t>(primitive)
          .Case<LoadOp, TileRotateHalfOp>([&](auto op) { return ::getSharedBytes(op, schedule); })
          .Case([&](RowReduceOp sum) {
            int64_t sums = sum.getNumOperands() * schedule.getRowsPerThread();
            return schedule.getThreadsPerRow() > kWarpSize ? 2 * warps * sums * kFloatBytes : 0;
          })
          .Case([&](BlockAmaxOp max) {
            if (max.getColumns() == 1) {
              // A thread first takes the largest of its own rows in each block.
              int64_t own = std::max<int64_t>(int64_t(max.getRows()) / schedule.getRowTeams(), 1);
              return 2 * schedule.getStepRows() / own * slots * kFloatBytes;
            }
            int64_t blocks = llvm::divideCeilSigned(slots, int64_t(max.getColumns()));
            return max.getRows() > 1 ? 2 * blocks * schedule.getStepRows() * kFloatBytes : 0;
          })
          .Case([&](StoreOp store) {
            constexpr int64_t kSkew = 128;
            return store.getTransposed() ? schedule.getTileRows() * slots + kSkew : 0;
          })
          .Case([&](TransposedOp transposed) {
            int64_t skew = schedule.getTileRows() / kVector * 16;
            return getPackedBytes(transposed.getFormat(), schedule.getTileRows() * slots) + skew;
          })
          .Case<AtomicAmaxOp, RehearseOp>([&](auto) { return warps * kFloatBytes; })
          .Case([&](ColumnReduceOp reduce) {
            if (reduce.isTotal())
              return warps * kFloatBytes;
            return schedule.getRowTeams() > 1 ? schedule.getRowTeams() * slots * kFloatBytes : 0;
          })
          .Default([](Operation *) { return 0; });
  return int64_t(llvm::alignTo(bytes, 16));
}

AffineExpr TileProgramOp::getNumRowTiles() {
  int64_t tileRows = getScheduleAttr().getTileRows();
  return tileRows ? getGridRows().ceilDiv(tileRows) : getAffineConstantExpr(1, getContext());
}

AffineExpr TileProgramOp::getCtas() {
  ScheduleAttr schedule = getScheduleAttr();
  return getNumRowTiles() * llvm::divideCeil(getColumns(), schedule.getSegmentColumns() *
                                                               schedule.getSegmentsPerCta());
}

SetVector<Operation *> TileProgramOp::getRehearsedOps() {
  SetVector<Operation *> needed;
  needed.insert_range(getOps<RehearseOp>());
  for (size_t next = 0; next < needed.size(); ++next)
    for (Value operand : needed[next]->getOperands())
      if (Operation *producer = operand.getDefiningOp())
        needed.insert(producer);
  return needed;
}

int64_t TileProgramOp::getSharedBytes() {
  int64_t bytes = 0, inRehearsal = 0;
  getBody()->walk([&](Operation *primitive) {
    bytes += isa<RehearseOp>(primitive) ? 0 : kernel::getSharedBytes(primitive);
  });
  for (Operation *primitive : getRehearsedOps())
    inRehearsal += kernel::getSharedBytes(primitive);
  return std::max(bytes, inRehearsal);
}

bool KernelOp::isScheduled() {
  return llvm::all_of(getOps<TileProgramOp>(), [](TileProgramOp tileProgram) {
    return tileProgram.getSchedule().has_value();
  });
}

DeviceCallOp KernelOp::getPersistentCall() {
  auto call = getBody()->empty() ? nullptr : dyn_cast<DeviceCallOp>(getBody()->front());
  return call && call.getPersistent() ? call : nullptr;
}

SmallVector<TensorMapAttr> DeviceCallOp::listTensorMaps() {
  if (!getTensorMaps())
    return {};
  return SmallVector<TensorMapAttr>(getTensorMapsAttr().getAsRange<TensorMapAttr>());
}

std::vector<RehearseOp> KernelOp::getRehearsals() {
  std::vector<RehearseOp> rehearsals;
  for (TileProgramOp tileProgram : getOps<TileProgramOp>())
    llvm::append_range(rehearsals, tileProgram.getOps<RehearseOp>());
  return rehearsals;
}

BlockArgument KernelOp::getRehearsalMark() {
  if (!getMainloop())
    return {};
  std::vector<RehearseOp> rehearsals = getRehearsals();
  return rehearsals.empty() ? nullptr : cast<BlockArgument>(rehearsals.front().getBuffer());
}

int64_t KernelOp::getThreads() {
  if (MainloopOp gemm = getMainloop())
    return gemm.getThreads();
  Operation &first = getBody()->front();
  if (auto tileProgram = dyn_cast<TileProgramOp>(first))
    return tileProgram.getScheduleAttr().getThreads();
  return cast<DeviceCallOp>(first).getThreads();
}

int64_t KernelOp::getSharedBytes() {
  if (MainloopOp gemm = getMainloop())
    return gemm.getSharedBytes();
  int64_t bytes = 0;
  for (TileProgramOp tileProgram : getOps<TileProgramOp>())
    bytes = std::max(bytes, tileProgram.getSharedBytes());
  for (DeviceCallOp deviceCall : getOps<DeviceCallOp>())
    bytes = std::max(bytes, int64_t(deviceCall.getSharedBytes()));
  return bytes;
}

int64_t KernelOp::getOccupancy() {
  std::optional<int64_t> occupancy;
  for (TileProgramOp tileProgram : getOps<TileProgramOp>()) {
    int64_t wanted = tileProgram.getScheduleAttr().getOccupancy();
    occupancy = std::min(wanted, occupancy.value_or(wanted));
  }
  return occupancy.value_or(1);
}

void KernelOp::setOccupancy(int64_t occupancy) {
  for (TileProgramOp tileProgram : getOps<TileProgramOp>()) {
    ScheduleAttr old = tileProgram.getScheduleAttr();
    tileProgram.setScheduleAttr(old.withResources(old.getPrefetch(), occupancy));
  }
}

AffineExpr KernelOp::getCtas() {
  if (MainloopOp gemm = getMainloop())
    return gemm.getCtas();
  AffineExpr ctas = getAffineConstantExpr(0, getContext());
  for (TileProgramOp tileProgram : getOps<TileProgramOp>())
    ctas = ctas + tileProgram.getCtas();
  for (DeviceCallOp deviceCall : getOps<DeviceCallOp>())
    ctas = ctas + deviceCall.getCtas().getResult(0);
  return ctas;
}

int64_t KernelOp::getBytesMoved(const ProgramDims &dims) {
  int64_t bytes = getMainloop() ? getMainloop().getBytesRead(dims) : 0;
  for (DeviceCallOp deviceCall : getOps<DeviceCallOp>())
    bytes += deviceCall.getBytes();
  for (TileProgramOp tileProgram : getOps<TileProgramOp>()) {
    if (tileProgram->hasAttr(kIfColdAttr))
      continue;
    int64_t rows = dims.getBound(tileProgram.getRowCount());
    int64_t columns = tileProgram.getColumns();
    auto count = [&](TypedValue<BufferType> buffer, int64_t elements) {
      bytes += getPackedBytes(getElement(buffer), elements);
    };
    tileProgram.walk([&](Operation *primitive) {
      TypeSwitch<Operation *>(primitive)
          .Case([&](LoadOp load) {
            int64_t width = columns;
            if (ColumnMapAttr map = load.getColumnMapAttr())
              width = map.getPeriod() ? map.getPeriod() : columns / map.getRepeat();
            int64_t height = load.getRowStride() ? rows : 1;
            if (GatherAttr gather = load.getGatherAttr())
              height /= gather.getCopies();
            count(load.getBuffer(), height * (load.getColumnStride() ? width : 1));
          })
          .Case([&](StoreOp store) { count(store.getBuffer(), rows * columns); })
          .Case([&](StorePerRowOp store) {
            count(store.getBuffer(), rows * columns / int64_t(*tileProgram.getSegment()));
          })
          .Case<LoadScalesOp, StoreScalesOp>([&](auto op) {
            count(op.getBuffer(),
                  rows * columns /
                      (op.getScaleArray().getRows() * op.getScaleArray().getColumns()));
          })
          .Case([&](ColumnReduceOp sum) {
            count(sum.getBuffer(),
                  sum.isTotal()
                      ? 1
                      : (sum.getPartial() ? dims.getBound(tileProgram.getNumRowTiles()) : 1) *
                            columns);
          });
    });
  }
  return bytes;
}
