#include "dialects/te/Ops.h"
#include "lib/Transforms/JoinedStep.h"
#include "te/Transforms/Passes.h"
#include "llvm/ADT/MapVector.h"

namespace mlir::te {
#define GEN_PASS_DEF_FUSECASTSPASS
#include "te/Transforms/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;

/// Replaces casts that differ only in their directions by one, in the place of the first.
static void merge(ArrayRef<QuantizeOp> casts) {
  SmallVector<Type, 2> types;
  for (Direction direction : {Direction::Rowwise, Direction::Columnwise})
    for (QuantizeOp op : casts)
      for (Type type : op.getResultTypes())
        if (cast<QuantizedType>(type).getDirection() == direction &&
            !llvm::is_contained(types, type))
          types.push_back(type);

  QuantizeOp first = casts.front();
  OpBuilder builder(first);
  auto merged =
      QuantizeOp::create(builder, first.getLoc(), types, first.getInput(), first.getScale());
  for (QuantizeOp op : casts) {
    for (Value copy : op.getCopies())
      copy.replaceAllUsesWith(merged.getResult(copy.getType() == types.front() ? 0 : 1));
    op.erase();
  }
}

namespace {
struct FuseCasts : te::impl::FuseCastsPassBase<FuseCasts> {
  void runOnOperation() override {
    if (failed(verifyProgram(getOperation())))
      return signalPassFailure();
    JoinedStep step(getOperation());
    llvm::MapVector<std::tuple<Value, Value, Type>, SmallVector<QuantizeOp>> groups;
    for (QuantizeOp op : step.getOps<QuantizeOp>())
      groups[{op.getInput(), op.getScale(), getElementType(op.getResult(0).getType())}].push_back(
          op);
    for (ArrayRef<QuantizeOp> casts : llvm::make_second_range(groups))
      if (casts.size() > 1)
        merge(casts);
  }
};
} // namespace
