// What a scheduled kernel needs of the GPU. The device library asserts at compile time that the
// shared memory granted here is enough.

#include "dialects/kernel/Ops.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

static constexpr int64_t kWarpSize = 32;
static constexpr int64_t kFloatBytes = 4;

int64_t kernel::getSharedBytes(Operation *primitive, ScheduleAttr schedule) {
  int64_t warps = schedule.getThreads() / kWarpSize;
  int64_t bytes =
      TypeSwitch<Operation *, int64_t>(primitive)
          .Case([&](RowSumOp sum) -> int64_t {
            // Two sets, used in turn, so that one barrier a step is enough.
            int64_t sums = sum.getNumOperands() * schedule.getRows();
            return schedule.getLanes() > kWarpSize ? 2 * warps * sums * kFloatBytes : 0;
          })
          .Case([&](PairOp pair) -> int64_t {
            int64_t vector = ScheduleAttr::kVectorColumns;
            int64_t distance = pair.getDistance();
            bool inThread = vector % (2 * distance) == 0;
            bool inWarp = distance % vector == 0 && schedule.getLanes() <= kWarpSize &&
                          schedule.getVectors() == 1;
            return inThread || inWarp ? 0 : schedule.getGroups() * schedule.getSlots() * kFloatBytes;
          })
          .Case([&](StoreOp store) -> int64_t {
            int64_t skew = 128;
            return store.getTransposed() ? schedule.getBand() * schedule.getSlots() + skew : 0;
          })
          .Case([&](RaiseMaxOp) { return warps * kFloatBytes; })
          .Case([&](SumColumnsOp) -> int64_t {
            int64_t groups = schedule.getGroups();
            return groups > 1 ? groups * schedule.getSlots() * kFloatBytes : 0;
          })
          .Default([](Operation *) { return 0; });
  return llvm::alignTo(bytes, 16);
}

AffineExpr SectionOp::getBands() {
  int64_t band = getScheduleAttr().getBand();
  return band ? getRowCount().ceilDiv(band) : getAffineConstantExpr(1, getContext());
}

AffineExpr SectionOp::getBlocks() {
  ScheduleAttr schedule = getScheduleAttr();
  return getBands() * llvm::divideCeil(getColumns(), schedule.getRun() * schedule.getRuns());
}

int64_t SectionOp::getSharedBytes() {
  int64_t bytes = 0;
  for (Operation &primitive : *getBody())
    bytes += kernel::getSharedBytes(&primitive, getScheduleAttr());
  return bytes;
}

bool KernelOp::isScheduled() {
  return llvm::all_of(getOps<SectionOp>(),
                      [](SectionOp section) { return section.getSchedule().has_value(); });
}

int64_t KernelOp::getThreads() {
  Operation &first = getBody()->front();
  if (auto section = dyn_cast<SectionOp>(first))
    return section.getScheduleAttr().getThreads();
  return cast<RoutineOp>(first).getThreads();
}

int64_t KernelOp::getSharedBytes() {
  int64_t bytes = 0;
  for (SectionOp section : getOps<SectionOp>())
    bytes = std::max(bytes, section.getSharedBytes());
  return bytes;
}

AffineExpr KernelOp::getBlocks() {
  AffineExpr blocks = getAffineConstantExpr(0, getContext());
  for (SectionOp section : getOps<SectionOp>())
    blocks = blocks + section.getBlocks();
  for (RoutineOp routine : getOps<RoutineOp>())
    blocks = blocks + routine.getBlocks().getResult(0);
  return blocks;
}

int64_t KernelOp::getBytesMoved(const ProgramDims &dims) {
  int64_t bytes = 0;
  for (RoutineOp routine : getOps<RoutineOp>())
    bytes += routine.getBytes();
  for (SectionOp section : getOps<SectionOp>()) {
    int64_t rows = dims.getBound(section.getRowCount());
    int64_t columns = section.getColumns();
    auto count = [&](TypedValue<BufferType> buffer, int64_t elements) {
      bytes += elements * getElementBytes(buffer.getType().getElementType());
    };
    for (LoadOp load : section.getOps<LoadOp>()) {
      int64_t width = load.getPeriodic() ? *section.getSegment() : columns;
      count(load.getBuffer(), (load.getRowStride() ? rows : 1) * (load.getColumnStride() ? width : 1));
    }
    for (StoreOp store : section.getOps<StoreOp>())
      count(store.getBuffer(), rows * columns);
    for (SumColumnsOp sum : section.getOps<SumColumnsOp>())
      count(sum.getBuffer(), dims.getBound(section.getBands()) * columns);
  }
  return bytes;
}
