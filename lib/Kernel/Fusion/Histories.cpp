#include "Histories.h"

#include "TileOps.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

Histories::Histories(Block &block) {
  for (RecordAmaxOp record : block.getOps<RecordAmaxOp>()) {
    Value history = record.getHistory();
    auto previous = history.hasOneUse() ? history.getDefiningOp<RecordAmaxOp>() : nullptr;
    size_t index = previous ? indices.at(previous) : runs.size();
    if (!previous) {
      bool isRead = llvm::any_of(history.getUsers(), [](Operation *user) {
        return isView(user) || (isTileOp(user) && !isa<RecordAmaxOp, ReadScaleOp>(user));
      });
      runs.push_back({history, Value(), isRead});
      starts.try_emplace(history, index);
    }
    runs[index].last = record;
    indices[record] = index;
  }
}
