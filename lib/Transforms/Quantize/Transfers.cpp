#include "Transfers.h"

#include "dialects/te/Ranks.h"
#include "lib/Transforms/Autodiff/Step.h"
#include "te/Support/Remarks.h"

using namespace mlir;
using namespace mlir::te;

/// The type of the copy that a GEMM makes of `operand`. Null if it is no such operand.
static QuantizedType getCopyType(OpOperand &operand, const Layers &layers) {
  GemmOpInterface gemm = asFloatGemm(operand.getOwner());
  if (!gemm || operand.getOperandNumber() > 1)
    return nullptr;
  Layer layer = layers.lookup(gemm.getLayerAttr());
  if (!layer.isQuantized(gemm.getRole()))
    return nullptr;
  auto [left, right] = layer.getOperands(gemm.getRole());
  Type type = operand.get().getType();
  return operand.getOperandNumber() == 0 ? layer.getCopyType(left, type, gemm.getLhsDirection())
                                         : layer.getCopyType(right, type, gemm.getRhsDirection());
}

/// The uses of `gather` that can take codes.
static SmallVector<OpOperand *> findQuantizedUses(AllGatherOp gather, const Layers &layers) {
  int64_t rows = getMaxRows(gather.getInput().getType());
  SmallVector<OpOperand *> uses;
  for (OpOperand &use : gather->getUses()) {
    QuantizedType type = getCopyType(use, layers);
    if (!type || type.isGrouped() || type.getCodes().getRank() < 2)
      continue;
    if (!type.isPerTensor() && rows % type.getBlockRows() != 0) {
      emitRemark(gather.getLoc(), RemarkKind::Sharding)
          << "an operand of " << asFloatGemm(use.getOwner()).getLayerAttr()
          << " is gathered before it is quantized: each rank has " << rows
          << " rows, and its blocks have " << type.getBlockRows();
      return {};
    }
    uses.push_back(&use);
  }
  return uses;
}

GatheredOperands::GatheredOperands(ModuleOp module, const Layers &layers) {
  for (AllGatherOp gather : getAllOps<AllGatherOp>(module)) {
    for (OpOperand *use : findQuantizedUses(gather, layers)) {
      groups[use] = gather.getRanks();
      use->set(gather.getInput());
    }
    // Where a tensor is rounded depends on its users.
    if (gather->use_empty())
      gather.erase();
  }
}

Value GatheredOperands::reduceAmax(ImplicitLocOpBuilder &builder, OpOperand &operand,
                                   Value amax) const {
  RankGroupAttr ranks = getRanks(operand);
  return ranks ? AllReduceOp::create(builder, amax.getType(), Reduction::Max, amax, ranks) : amax;
}

Value GatheredOperands::getOwnSeed(ImplicitLocOpBuilder &builder, OpOperand &operand,
                                   Value seed) const {
  RankGroupAttr ranks = getRanks(operand);
  return ranks ? createOwnSeed(builder, seed, ranks) : seed;
}

Value GatheredOperands::gather(ImplicitLocOpBuilder &builder, OpOperand &operand,
                               Value copy) const {
  RankGroupAttr ranks = getRanks(operand);
  if (!ranks)
    return copy;
  return AllGatherOp::create(builder, getWholeType(copy.getType(), ranks.getSize()), copy, ranks);
}

void te::eraseFanOuts(ModuleOp module) {
  module.walk([](FanOutOp op) {
    op.replaceAllUsesWith(op.getInput());
    op.erase();
  });
}

bool te::isTurn(Operation *op) {
  auto decode = isa<QuantizeOp>(op) ? op->getOperand(0).getDefiningOp<DequantizeOp>() : nullptr;
  return decode && decode.getInput().getDefiningOp<AllGatherOp>();
}

Value te::turnCodes(ImplicitLocOpBuilder &builder, Value rowwise, Value scale, QuantizedType type) {
  // A code times 1 / scale times scale is off by two FP32 roundings, and so narrows to itself.
  Shape shape = getShape(rowwise.getType());
  Value decoded = DequantizeOp::create(builder, getTensorType(shape, builder.getF32Type()), rowwise,
                                       /*groups=*/Value());
  return QuantizeOp::create(builder, type.withCodes(getTensorType(shape, getElementType(type))),
                            decoded, scale, /*groups=*/Value())
      .getResult(0);
}

/// The rowwise MXFP8 type of the rows that `exchange` moves, if only such layers read them.
static QuantizedType getDispatchedType(Operation *exchange, const Layers &layers) {
  auto select = exchange->hasOneUse() ? dyn_cast<SelectRowsOp>(*exchange->user_begin()) : nullptr;
  // FP16 cannot hold all decoded values.
  if (!select || select.getType().getElementType().isF16())
    return nullptr;
  QuantizedType lines;
  for (OpOperand &use : select->getUses()) {
    QuantizedType type = getCopyType(use, layers);
    if (!type || !isa<Float8E8M0FNUType>(type.getScaleType()))
      return nullptr;
    if (!type.isColumnwise())
      lines = QuantizedType::get(
          withElementType(exchange->getResult(0).getType(), getElementType(type)),
          Direction::Rowwise, type.getBlock(), type.getScaleType());
  }
  return lines;
}

void te::quantizeDispatches(ModuleOp module, const Layers &layers) {
  SmallVector<Operation *> exchanges;
  llvm::append_range(exchanges, getAllOps<AllToAllOp>(module));
  llvm::append_range(exchanges, getAllOps<AllToAllVOp>(module));
  for (Operation *exchange : exchanges) {
    QuantizedType type = getDispatchedType(exchange, layers);
    if (!type)
      continue;
    auto reader = cast<GemmOpInterface>(*exchange->user_begin()->user_begin());
    ImplicitLocOpBuilder builder(exchange->getLoc(), exchange);
    Value rows = exchange->getOperand(0);
    Value codes = BlockQuantizeOp::create(builder, type, /*counts=*/Type(), rows,
                                          /*amax=*/Value(), /*seed=*/Value(), /*groups=*/Value(),
                                          /*stream=*/0, /*epsilon=*/APFloat(0.0F),
                                          /*power_of_two=*/false, /*hadamard=*/false,
                                          layers.lookup(reader.getLayerAttr()).castsInfinityToNan())
                      .getCopy();
    Value arrived = builder.clone(*exchange)->getResult(0);
    arrived.getDefiningOp()->setOperand(0, codes);
    arrived.setType(type);
    exchange->replaceAllUsesWith(
        DequantizeOp::create(builder, rows.getType(), arrived, /*groups=*/Value()));
    exchange->erase();
  }
}
