#include "lib/Transforms/Autodiff/Step.h"
#include "te/Transforms/EntryValues.h"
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
  auto merged = QuantizeOp::create(builder, first.getLoc(), types, first->getOperands(),
                                   first.getProperties());
  for (QuantizeOp op : casts) {
    for (Value copy : op.getCopies())
      copy.replaceAllUsesWith(merged.getResult(copy.getType() == types.front() ? 0 : 1));
    op.erase();
  }
}

static void mergePerTensorCasts(ModuleOp module) {
  llvm::MapVector<std::tuple<Value, Value, Value, Type, Attribute>, SmallVector<QuantizeOp>> groups;
  for (QuantizeOp op : getAllOps<QuantizeOp>(module))
    if (!op.getCounts())
      groups[{op.getInput(), op.getScale(), op.getGroups(),
              getElementType(op.getResult(0).getType()), op.getNanOnInfinityAttr()}]
          .push_back(op);
  for (ArrayRef<QuantizeOp> casts : llvm::make_second_range(groups))
    if (casts.size() > 1)
      merge(casts);
}

namespace {
/// Where ops stand while some of them move. Operation::isBeforeInBlock would number the whole block
/// again after each move.
class OpOrder {
public:
  explicit OpOrder(ModuleOp module) {
    int64_t position = 0;
    for (auto [index, entry] : llvm::enumerate(getEntryPoints(module))) {
      for (BlockArgument argument : entry.getArguments())
        argumentEntries[argument] = index;
      // The gaps are for the ops that move before or after another.
      for (Operation &op : entry.getOps())
        places[&op] = {index, position += 3};
      places[entry.getEnd()] = {index, position += 3};
    }
  }

  bool areInOneEntry(Operation *a, Operation *b) const {
    return places.at(a).entry == places.at(b).entry;
  }

  /// Whether `user` could read `value`, which is in the same function.
  bool isAvailable(Value value, Operation *user) const {
    if (Operation *producer = value.getDefiningOp())
      return places.at(producer).position < places.at(user).position;
    return argumentEntries.at(value) <= places.at(user).entry;
  }

  void moveBefore(Operation *op, Operation *anchor) {
    op->moveBefore(anchor);
    record(op, anchor, -1);
  }
  void moveAfter(Operation *op, Operation *anchor) {
    op->moveAfter(anchor);
    record(op, anchor, 1);
  }
  /// For a new op that takes the place of `old`.
  void replace(Operation *old, Operation *op) { record(op, old, 0); }

private:
  struct Place {
    size_t entry;
    int64_t position;
  };

  void record(Operation *op, Operation *anchor, int64_t offset) {
    Place place = places.at(anchor);
    places[op] = {place.entry, place.position + offset};
  }

  DenseMap<Operation *, Place> places;
  DenseMap<Value, size_t> argumentEntries;
};
} // namespace

/// Moves an amax, with any reduction of it over ranks, if its operands allow that.
static bool moveAmaxBefore(Operation *amax, Operation *user, OpOrder &order) {
  auto isReady = [&](Value operand) {
    return order.isAvailable(operand, user) ||
           (isa<AllReduceOp>(amax) && moveAmaxBefore(operand.getDefiningOp(), user, order));
  };
  if (!isa_and_present<AmaxOp, AllReduceOp>(amax) || !llvm::all_of(amax->getOperands(), isReady))
    return false;
  order.moveBefore(amax, user);
  return true;
}

/// Moves `op` next to `first`, an earlier cast of its input, if its other operands allow that.
static bool moveNextTo(BlockQuantizeOp op, BlockQuantizeOp first, OpOrder &order) {
  auto isMissing = [&](Value operand) { return operand && !order.isAvailable(operand, first); };
  if (isMissing(op.getSeed()) || isMissing(op.getGroups()))
    return false;
  // Counts that the backward pass returns stay there.
  if (op.getCounts() && !order.areInOneEntry(op, first))
    return false;
  if (isMissing(op.getAmax()) && !moveAmaxBefore(op.getAmax().getDefiningOp(), first, order))
    return false;
  order.moveAfter(op, first);
  return true;
}

static void gatherBlockCasts(ModuleOp module, OpOrder &order) {
  DenseMap<Value, SmallVector<BlockQuantizeOp>> gathered;
  for (BlockQuantizeOp op : getAllOps<BlockQuantizeOp>(module)) {
    SmallVector<BlockQuantizeOp> &earlier = gathered[op.getInput()];
    op->removeDiscardableAttr(kRepeatedAttr);
    auto *twin = llvm::find_if(earlier, [&](BlockQuantizeOp other) {
      return OperationEquivalence::isEquivalentTo(op, other, OperationEquivalence::exactValueMatch,
                                                  nullptr, OperationEquivalence::IgnoreLocations);
    });
    if (twin != earlier.end()) {
      op->replaceAllUsesWith(*twin);
      op.erase();
    } else if (earlier.empty() || moveNextTo(op, earlier.front(), order)) {
      earlier.push_back(op);
    }
  }
}

static void foldSwizzle(SwizzleOp swizzle) {
  Value copy = swizzle.getInput();
  Operation *producer = copy.getDefiningOp();
  if (!copy.hasOneUse() || !isa_and_present<BlockQuantizeOp, RequantizeOp>(producer) ||
      (swizzle.getGroups() && !llvm::is_contained(producer->getOperands(), swizzle.getGroups())))
    return;
  copy.setType(swizzle.getType());
  swizzle.replaceAllUsesWith(copy);
  swizzle.erase();
}

/// The te.swizzled_scales of what `decode` reads, if its users could have it from there.
static SwizzledScalesOp findSwizzledScales(DequantizeOp decode, const OpOrder &order) {
  for (Operation *user : decode.getInput().getUsers())
    if (auto scales = dyn_cast<SwizzledScalesOp>(user);
        scales && scales.getGroups() == decode.getGroups() && order.areInOneEntry(scales, decode) &&
        llvm::all_of(scales->getUsers(),
                     [&](Operation *reader) { return order.isAvailable(decode, reader); }))
      return scales;
  return nullptr;
}

static void formRequantize(BlockQuantizeOp encode, OpOrder &order) {
  auto decode = encode.getInput().getDefiningOp<DequantizeOp>();
  if (!decode || decode.getBlocksOnly() || decode.getGroups() != encode.getGroups() ||
      encode.getCopy().getType().isFp4() || encode.getCounts())
    return;
  // A grouped cast moves to the forward pass, which then saves codes and not the decoded values.
  if (!order.areInOneEntry(decode, encode) && !encode.getGroups())
    return;
  SmallVector<Operation *> others(decode->getUsers());
  llvm::erase(others, encode);
  // The ops whose results the new one takes over, after its copy.
  SmallVector<Operation *, 2> extras;
  if (!others.empty())
    extras.push_back(others.size() == 1 && isa<ConvertOp>(others[0]) ? others[0] : decode);
  if (SwizzledScalesOp scales = findSwizzledScales(decode, order))
    extras.push_back(scales);

  OpBuilder builder(decode);
  auto joined = RequantizeOp::create(
      builder, encode.getLoc(), encode.getCopy().getType(),
      llvm::map_to_vector(extras, [](Operation *op) { return op->getResult(0).getType(); }),
      decode.getInput(), decode.getGroups(), cast<FloatType>(decode.getType().getElementType()),
      encode.getEpsilon(), encode.getPowerOfTwo(), encode.getNanOnInfinity());
  order.replace(decode, joined);
  encode.getCopy().replaceAllUsesWith(joined.getCopy());
  encode.erase();
  for (auto [op, result] : llvm::zip_equal(extras, joined.getExtras())) {
    op->getResult(0).replaceAllUsesWith(result);
    if (op != decode)
      op->erase();
  }
  decode.erase();
}

namespace {
struct FuseCasts : te::impl::FuseCastsPassBase<FuseCasts> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (failed(joinStep(module)))
      return signalPassFailure();
    mergePerTensorCasts(module);
    OpOrder order(module);
    gatherBlockCasts(module, order);
    if (requantize) {
      llvm::for_each(getAllOps<SwizzleOp>(module), foldSwizzle);
      for (BlockQuantizeOp encode : getAllOps<BlockQuantizeOp>(module))
        formRequantize(encode, order);
    }
    llvm::for_each(module.getOps<func::FuncOp>(), eraseDeadOps);
  }
};
} // namespace
