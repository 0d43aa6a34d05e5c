#include "dialects/te/Ops.h"
#include "lib/Transforms/Autodiff/JoinedStep.h"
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

static void mergePerTensorCasts(JoinedStep &step) {
  llvm::MapVector<std::tuple<Value, Value, Value, Type, Attribute>, SmallVector<QuantizeOp>> groups;
  for (QuantizeOp op : step.getOps<QuantizeOp>())
    if (!op.getCounts())
      groups[{op.getInput(), op.getScale(), op.getGroups(),
              getElementType(op.getResult(0).getType()), op.getNanOnInfinityAttr()}]
          .push_back(op);
  for (ArrayRef<QuantizeOp> casts : llvm::make_second_range(groups))
    if (casts.size() > 1)
      merge(casts);
}

/// Whether `user` could read `value`, in a JoinedStep.
static bool isAvailable(Value value, Operation *user) {
  if (value.getParentBlock() != user->getBlock())
    return cast<func::FuncOp>(user->getParentOp()).getName() == kBackwardEntry;
  return !value.getDefiningOp() || value.getDefiningOp()->isBeforeInBlock(user);
}

/// Moves an amax, with any reduction of it over ranks, if its operands allow that.
static bool moveAmaxBefore(Operation *amax, Operation *user) {
  auto isReady = [&](Value operand) {
    return isAvailable(operand, user) ||
           (isa<AllReduceOp>(amax) && moveAmaxBefore(operand.getDefiningOp(), user));
  };
  if (!isa_and_present<AmaxOp, AllReduceOp>(amax) || !llvm::all_of(amax->getOperands(), isReady))
    return false;
  amax->moveBefore(user);
  return true;
}

/// Moves `op` next to `first`, an earlier cast of its input, if its other operands allow that.
static bool moveNextTo(BlockQuantizeOp op, BlockQuantizeOp first) {
  auto isMissing = [&](Value operand) { return operand && !isAvailable(operand, first); };
  if (isMissing(op.getSeed()) || isMissing(op.getGroups()))
    return false;
  // Counts that @backward returns stay there.
  if (op.getCounts() && op->getBlock() != first->getBlock())
    return false;
  if (isMissing(op.getAmax()) && !moveAmaxBefore(op.getAmax().getDefiningOp(), first))
    return false;
  op->moveAfter(first);
  return true;
}

static void gatherBlockCasts(JoinedStep &step) {
  DenseMap<Value, SmallVector<BlockQuantizeOp>> gathered;
  for (BlockQuantizeOp op : step.getOps<BlockQuantizeOp>()) {
    SmallVector<BlockQuantizeOp> &earlier = gathered[op.getInput()];
    auto *twin = llvm::find_if(earlier, [&](BlockQuantizeOp other) {
      return OperationEquivalence::isEquivalentTo(op, other, OperationEquivalence::exactValueMatch,
                                                  nullptr, OperationEquivalence::IgnoreLocations);
    });
    if (twin != earlier.end()) {
      op->replaceAllUsesWith(*twin);
      op.erase();
    } else if (earlier.empty() || moveNextTo(op, earlier.front())) {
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
static SwizzledScalesOp findSwizzledScales(DequantizeOp decode) {
  for (Operation *user : decode.getInput().getUsers())
    if (auto scales = dyn_cast<SwizzledScalesOp>(user);
        scales && scales.getGroups() == decode.getGroups() &&
        scales->getBlock() == decode->getBlock() &&
        llvm::all_of(scales->getUsers(),
                     [&](Operation *reader) { return isAvailable(decode, reader); }))
      return scales;
  return nullptr;
}

static void formRequantize(BlockQuantizeOp encode) {
  auto decode = encode.getInput().getDefiningOp<DequantizeOp>();
  if (!decode || decode.getBlocksOnly() || decode.getGroups() != encode.getGroups() ||
      encode.getCopy().getType().isFp4() || encode.getCounts())
    return;
  // A grouped cast moves to @forward, which then saves codes and not the decoded values.
  if (decode->getBlock() != encode->getBlock() && !encode.getGroups())
    return;
  SmallVector<Operation *> others(decode->getUsers());
  llvm::erase(others, encode);
  // The ops whose results the new one takes over, after its copy.
  SmallVector<Operation *, 2> extras;
  if (!others.empty())
    extras.push_back(others.size() == 1 && isa<ConvertOp>(others[0]) ? others[0] : decode);
  if (SwizzledScalesOp scales = findSwizzledScales(decode))
    extras.push_back(scales);

  OpBuilder builder(decode);
  auto joined = RequantizeOp::create(
      builder, encode.getLoc(), encode.getCopy().getType(),
      llvm::map_to_vector(extras, [](Operation *op) { return op->getResult(0).getType(); }),
      decode.getInput(), decode.getGroups(), cast<FloatType>(decode.getType().getElementType()),
      encode.getEpsilon(), encode.getPowerOfTwo(), encode.getNanOnInfinity());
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
    if (failed(verifyProgram(getOperation())))
      return signalPassFailure();
    JoinedStep step(getOperation());
    mergePerTensorCasts(step);
    gatherBlockCasts(step);
    if (!requantize)
      return;
    llvm::for_each(step.getOps<SwizzleOp>(), foldSwizzle);
    llvm::for_each(step.getOps<BlockQuantizeOp>(), formRequantize);
  }
};
} // namespace
