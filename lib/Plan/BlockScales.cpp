#include "BlockScales.h"

#include "dialects/te/Signature.h"
#include "mlir/IR/PatternMatch.h"
#include "runtime/format/Libraries.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::te {
namespace {

namespace format = ::te::format;

int64_t countStoredRows(QuantizedType type) {
  return type.isColumnwise() ? getColumns(type) : getMaxRows(type);
}

/// Applies `convert`, which keeps the shape, to the whole that `value` is cut from, and cuts the
/// result in the same way.
Value convertWhole(OpBuilder &builder, Value value, function_ref<Value(Value)> convert) {
  auto slice = value.getDefiningOp<SliceOp>();
  if (!slice)
    return convert(value);
  Value whole = convertWhole(builder, slice.getInput(), convert);
  RankedTensorType codes = withElementType(value.getType(), getElementType(whole.getType()));
  auto quantized = dyn_cast<QuantizedType>(whole.getType());
  return SliceOp::create(builder, slice.getLoc(),
                         quantized ? Type(quantized.withCodes(codes)) : Type(codes), whole,
                         slice.getAxis(), slice.getOffset());
}

/// Sets an operand, and erases the slices that only it used.
void replaceOperand(OpOperand &operand, Value value) {
  auto slice = operand.get().getDefiningOp<SliceOp>();
  operand.set(value);
  while (slice && slice->use_empty())
    std::exchange(slice, slice.getInput().getDefiningOp<SliceOp>()).erase();
}

/// The op that computes the whole of `value`, here or in the entry point that saves or prepares it.
Operation *findProducer(Value value) {
  value = resolveView(value).source;
  auto argument = dyn_cast<BlockArgument>(value);
  if (!argument)
    return value.getDefiningOp();
  auto reader = cast<func::FuncOp>(argument.getOwner()->getParentOp());
  EntryValue entryValue = getEntryValue(argument);
  if (entryValue.role != Role::Saved && entryValue.role != Role::PreparedWeight)
    return nullptr;
  for (auto entry : reader->getBlock()->getOps<func::FuncOp>())
    for (OpOperand &result : entry.front().getTerminator()->getOpOperands())
      if (getReturnedValue(result).name == entryValue.name)
        return result.get().getDefiningOp();
  return nullptr;
}

bool hasPowerOfTwoScales(Value codes) {
  Operation *producer = findProducer(codes);
  // Other ranks make their codes in the same way.
  if (isa_and_present<AllGatherOp, AllToAllOp, RingExchangeOp, WaitOp, ChunkOp, AssembleOp>(
          producer))
    return llvm::all_of(producer->getOperands(), hasPowerOfTwoScales);
  return producer && TypeSwitch<Operation *, bool>(producer)
                         .Case<BlockQuantizeOp, RequantizeOp>(
                             [](auto quantize) { return quantize.getPowerOfTwo(); })
                         .Default(false);
}

/// Gathers `value`, its slices and the arguments that it is saved for. Fails if any of them has a
/// user whose meaning depends on the layout.
LogicalResult collectAliases(Value value, SetVector<Value> &aliases) {
  if (!aliases.insert(value))
    return success();
  for (OpOperand &use : value.getUses()) {
    Operation *user = use.getOwner();
    if (isa<ScaledGemmOp, DequantizeOp, RequantizeOp, GlobalScaleOp>(user))
      continue;
    if (isa<SliceOp>(user) && succeeded(collectAliases(user->getResult(0), aliases)))
      continue;
    if (!isa<func::ReturnOp>(user))
      return failure();
    auto writer = cast<func::FuncOp>(user->getParentOp());
    EntryValue entryValue = getReturnedValue(use);
    if (entryValue.role != Role::Saved)
      return failure();
    for (auto entry : writer->getBlock()->getOps<func::FuncOp>())
      for (BlockArgument argument : entry.getArguments())
        if (getEntryValue(argument).name == entryValue.name &&
            failed(collectAliases(argument, aliases)))
          return failure();
  }
  return success();
}

LogicalResult swizzleAtSource(Value codes) {
  Operation *producer = findProducer(codes);
  SetVector<Value> aliases;
  if (!isa_and_present<BlockQuantizeOp, RequantizeOp>(producer) ||
      failed(collectAliases(producer->getResult(0), aliases)))
    return failure();
  for (Value alias : aliases)
    alias.setType(cast<QuantizedType>(alias.getType()).withSwizzled(true));
  for (auto entry : producer->getParentOfType<ModuleOp>().getOps<func::FuncOp>())
    updateSignature(entry);
  return success();
}

bool isBlockSlice(Value value) {
  auto type = dyn_cast<QuantizedType>(value.getType());
  return type && !type.isPerTensor() && value.getDefiningOp<SliceOp>();
}

/// `op` is a te.dequantize or a te.swizzle.
void sinkSlice(Operation *op) {
  OpBuilder builder(op);
  Type result = op->getResult(0).getType();
  Value sliced = convertWhole(builder, op->getOperand(0), [&](Value whole) {
    auto type = cast<QuantizedType>(whole.getType());
    Operation *copy = builder.clone(*op);
    copy->setOperand(0, whole);
    copy->getResult(0).setType(isa<SwizzleOp>(op)
                                   ? Type(type.withSwizzled(true))
                                   : Type(withElementType(type, getElementType(result))));
    return copy->getResult(0);
  });
  op->getResult(0).replaceAllUsesWith(sliced);
  replaceOperand(op->getOpOperand(0), sliced);
  op->erase();
}

} // namespace

format::ScaleMode getScaleMode(QuantizedType type) {
  if (type.isPerTensor())
    return format::ScaleMode::Tensor;
  if (type.getScaleType().isF32())
    return type.hasSquareBlocks() ? format::ScaleMode::Square128 : format::ScaleMode::Vector128;
  return type.isFp4() ? format::ScaleMode::Vector16 : format::ScaleMode::Vector32;
}

bool canReadInPlace(Value codes, int64_t offset, int64_t length, bool isRightOperand) {
  format::ScaleMode mode = getScaleMode(cast<QuantizedType>(codes.getType()));
  View view = resolveView(codes);
  int64_t first = view.offset / view.pitch + offset;
  bool hasTiles = mode != format::ScaleMode::Tensor && mode != format::ScaleMode::Vector128;
  if (hasTiles && first % format::kScaleTileRows != 0)
    return false;
  if (isRightOperand)
    length = int64_t(llvm::alignTo(length, kQuantizedPadding));
  else if (format::hasFp32Blocks(mode))
    length = int64_t(llvm::alignTo(length, format::kBlockGemmRows));
  int64_t rows = countStoredRows(cast<QuantizedType>(view.source.getType()));
  return first + length <= int64_t(llvm::alignTo(rows, kQuantizedPadding));
}

std::string findEmulationReason(ScaledGemmOp gemm, const Target &target) {
  QuantizedType lhs = gemm.getLhs().getType(), rhs = gemm.getRhs().getType();
  if (auto refusal =
          format::whyCublasRefuses(getScaleMode(lhs), getScaleMode(rhs), target.architecture))
    return (target.name + " " + *refusal).str();
  for (auto [codes, isRight] : {std::pair(gemm.getLhs(), false), std::pair(gemm.getRhs(), true)})
    if (!canReadInPlace(codes, 0, countStoredRows(codes.getType()), isRight))
      return std::string(isRight ? "its right" : "its left") +
             " operand is a slice that cannot be padded, or starts inside a tile of scales";
  return "";
}

bool needsSwizzle(QuantizedType type) {
  return !type.getScaleType().isF32() && !type.getSwizzled();
}

void recodeAsMxfp8(ScaledGemmOp gemm, const Target &target) {
  constexpr format::ScaleMode kMxfp8 = format::ScaleMode::Vector32;
  constexpr int64_t kBlockLength = 32;
  if (!format::hasFp32Blocks(getScaleMode(gemm.getLhs().getType())) ||
      format::whyCublasRefuses(kMxfp8, kMxfp8, target.architecture) ||
      !hasPowerOfTwoScales(gemm.getLhs()) || !hasPowerOfTwoScales(gemm.getRhs()))
    return;

  // A smaller block's scale is no larger, so each code is multiplied by a power of two that fits.
  ImplicitLocOpBuilder builder(gemm.getLoc(), gemm);
  auto recode = [&](Value whole) -> Value {
    auto type = cast<QuantizedType>(whole.getType());
    int64_t block[] = {1, 1};
    block[type.isColumnwise() ? 0 : 1] = kBlockLength;
    Type recoded = QuantizedType::get(type.getCodes(), type.getDirection(), block,
                                      builder.getType<Float8E8M0FNUType>());
    return RequantizeOp::create(builder, recoded, /*extras=*/TypeRange(), whole, /*groups=*/Value(),
                                builder.getF32Type(), /*epsilon=*/APFloat(0.0F))
        .getCopy();
  };
  for (OpOperand *operand : {&gemm.getLhsMutable(), &gemm.getRhsMutable()})
    replaceOperand(*operand, convertWhole(builder, operand->get(), recode));
}

void swizzleGemmOperands(func::FuncOp entry) {
  for (auto gemm : entry.getOps<ScaledGemmOp>()) {
    ImplicitLocOpBuilder builder(gemm.getLoc(), gemm);
    auto swizzle = [&](Value whole) -> Value {
      Type type = cast<QuantizedType>(whole.getType()).withSwizzled(true);
      return SwizzleOp::create(builder, type, whole, /*groups=*/Value());
    };
    for (OpOperand *operand : {&gemm.getLhsMutable(), &gemm.getRhsMutable()}) {
      Value codes = operand->get();
      if (needsSwizzle(cast<QuantizedType>(codes.getType())) && failed(swizzleAtSource(codes)))
        replaceOperand(*operand, convertWhole(builder, codes, swizzle));
    }
  }
}

void sinkBlockSlices(func::FuncOp entry) {
  for (Operation &op : llvm::make_early_inc_range(entry.front())) {
    if (isa<DequantizeOp, SwizzleOp>(op) && isBlockSlice(op.getOperand(0))) {
      sinkSlice(&op);
    } else if (auto requantize = dyn_cast<RequantizeOp>(op);
               requantize && isBlockSlice(requantize.getInput())) {
      Operation *previous = op.getPrevNode();
      IRRewriter rewriter(entry.getContext());
      rewriter.replaceOp(requantize, decompose(rewriter, requantize));
      sinkSlice(cast<DequantizeOp>(previous->getNextNode()));
    } else if (isa<GlobalScaleOp>(op)) {
      for (OpOperand &operand : op.getOpOperands())
        replaceOperand(operand, resolveView(operand.get()).source);
    }
  }
}

} // namespace mlir::te
