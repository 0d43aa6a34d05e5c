#include "te/Plan/Passes.h"

#include "ArenaAllocator.h"
#include "dialects/plan/Ops.h"

namespace mlir::te {
#define GEN_PASS_DEF_PLANMEMORYPASS
#include "te/Plan/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::plan;

namespace {

int64_t getFootprint(BufferOp buffer) {
  return int64_t(llvm::alignTo(buffer.getBytes(), kArenaAlignment));
}

/// The buffers of `space` that commands touch, in runs that must lie one after another: those that
/// one command clears, and each other buffer alone.
SmallVector<SmallVector<BufferOp>> getRuns(EntryOp entry, Space space) {
  SmallVector<SmallVector<BufferOp>> runs;
  DenseSet<BufferOp> taken;
  auto add = [&](ValueRange values) {
    SmallVector<BufferOp> run;
    for (BufferOp buffer : llvm::map_range(values, getBuffer))
      if (buffer.getSpace() == space && taken.insert(buffer).second)
        run.push_back(buffer);
    if (!run.empty())
      runs.push_back(std::move(run));
  };
  for (ZeroOp zero : entry.getOps<ZeroOp>())
    add(zero.getBuffers());
  for (auto [buffer, use] : getBufferUses(entry))
    add(buffer.getResult());
  return runs;
}

void placeSaved(ModuleOp module) {
  DenseMap<StringAttr, int64_t> offsets;
  int64_t end = 0;
  auto place = [&](BufferOp buffer) {
    auto [entry, isNew] = offsets.try_emplace(buffer.getNameAttr(), end);
    if (isNew)
      end += getFootprint(buffer);
    buffer.setOffset(entry->second);
  };
  for (EntryOp entry : module.getOps<EntryOp>()) {
    for (ArrayRef<BufferOp> run : getRuns(entry, Space::Saved))
      llvm::for_each(run, place);
    // Those that this entry declares and leaves alone keep their place too.
    for (BufferOp buffer : entry.getOps<BufferOp>())
      if (buffer.getSpace() == Space::Saved)
        place(buffer);
  }
}

/// A run of buffers, placed as one.
struct Allocation {
  SmallVector<BufferOp> buffers;
  BufferUse life;
  int64_t bytes = 0;
};

void placeWorkspace(EntryOp entry) {
  auto uses = getBufferUses(entry);
  SmallVector<Allocation> allocations;
  for (SmallVector<BufferOp> &run : getRuns(entry, Space::Workspace)) {
    Allocation &allocation = allocations.emplace_back(Allocation{run, uses[run.front()]});
    for (BufferOp buffer : run) {
      allocation.life.first = std::min(allocation.life.first, uses[buffer].first);
      allocation.life.last = std::max(allocation.life.last, uses[buffer].last);
      allocation.bytes += getFootprint(buffer);
    }
  }
  // Ties go in program order, so that the plan is the same with any standard library.
  llvm::sort(allocations, [](const Allocation &lhs, const Allocation &rhs) {
    if (lhs.bytes != rhs.bytes)
      return lhs.bytes > rhs.bytes;
    return BufferOp(lhs.buffers.front())->isBeforeInBlock(rhs.buffers.front());
  });

  ArenaAllocator arena(llvm::count_if(llvm::make_pointer_range(*entry.getBody()), isCommand));
  for (const Allocation &allocation : allocations) {
    int64_t offset = arena.allocate(allocation.bytes, allocation.life.first, allocation.life.last);
    for (BufferOp buffer : allocation.buffers) {
      buffer.setOffset(offset);
      offset += getFootprint(buffer);
    }
  }
}

struct PlanMemoryPass : te::impl::PlanMemoryPassBase<PlanMemoryPass> {
  void runOnOperation() override {
    placeSaved(getOperation());
    llvm::for_each(getOperation().getOps<EntryOp>(), placeWorkspace);
  }
};

} // namespace
