#include "te/Plan/Passes.h"

#include "ArenaAllocator.h"
#include "dialects/plan/Streams.h"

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

/// What placing needs of an entry. One too large for the cache is slow to go through again.
struct EntryBuffers {
  explicit EntryBuffers(EntryOp entry) : order(entry), uses(getBufferUses(order)) {}

  /// The buffers of `space` that commands touch, in runs that must lie one after another: those
  /// that one command clears, and each other buffer alone.
  SmallVector<SmallVector<BufferOp>> getRuns(Space space) const;

  StreamOrder order;
  llvm::MapVector<BufferOp, BufferUse> uses;
};

SmallVector<SmallVector<BufferOp>> EntryBuffers::getRuns(Space space) const {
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
  for (Operation *command : order.getCommands())
    if (auto zero = dyn_cast<ZeroOp>(command))
      add(zero.getBuffers());
  for (BufferOp buffer : uses.keys())
    add(buffer.getResult());
  return runs;
}

/// Gives each saved name one offset in all entries.
class SavedArena {
public:
  void place(EntryOp entry, const EntryBuffers &buffers) {
    for (ArrayRef<BufferOp> run : buffers.getRuns(Space::Saved))
      for (BufferOp buffer : run)
        place(buffer);
    // Those that this entry declares and leaves alone keep their place too.
    for (BufferOp buffer : entry.getOps<BufferOp>())
      if (buffer.getSpace() == Space::Saved)
        place(buffer);
  }

private:
  void place(BufferOp buffer) {
    auto [known, isNew] = offsets.try_emplace(buffer.getNameAttr(), end);
    if (isNew)
      end += getFootprint(buffer);
    buffer.setOffset(known->second);
  }

  DenseMap<StringAttr, int64_t> offsets;
  int64_t end = 0;
};

/// A run of buffers, placed as one.
struct Allocation {
  SmallVector<BufferOp> buffers;
  BufferUse life;
  int64_t bytes = 0;
};

void placeWorkspace(const EntryBuffers &buffers) {
  SmallVector<Allocation> allocations;
  for (SmallVector<BufferOp> &run : buffers.getRuns(Space::Workspace)) {
    Allocation &allocation =
        allocations.emplace_back(Allocation{run, buffers.uses.lookup(run.front())});
    for (BufferOp buffer : run) {
      BufferUse use = buffers.uses.lookup(buffer);
      allocation.life.first = std::min(allocation.life.first, use.first);
      allocation.life.last = std::max(allocation.life.last, use.last);
      allocation.bytes += getFootprint(buffer);
    }
  }
  // Ties go in program order, so that the plan is the same with any standard library.
  llvm::sort(allocations, [](const Allocation &lhs, const Allocation &rhs) {
    if (lhs.bytes != rhs.bytes)
      return lhs.bytes > rhs.bytes;
    return BufferOp(lhs.buffers.front())->isBeforeInBlock(rhs.buffers.front());
  });

  ArenaAllocator arena(std::ssize(buffers.order.getCommands()));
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
    SavedArena saved;
    for (EntryOp entry : getOperation().getOps<EntryOp>()) {
      EntryBuffers buffers(entry);
      saved.place(entry, buffers);
      placeWorkspace(buffers);
    }
  }
};

} // namespace
