#include "RowCodes.h"

#include "lib/Transforms/Autodiff/Step.h"
#include "llvm/ADT/StringSet.h"

using namespace mlir;
using namespace mlir::te;

/// The type of the row codes that may stand for `operand`. Null unless it is the tokens or the
/// gradient of a grouped GEMM under MXFP8.
static QuantizedType getRowCodesType(OpOperand &operand, const Layers &layers) {
  auto gemm = dyn_cast<GroupedGemmOp>(operand.getOwner());
  if (!gemm || operand.getOperandNumber() > 1)
    return nullptr;
  Layer layer = layers.lookup(gemm.getLayerAttr());
  auto [left, right] = layer.getOperands(gemm.getRole());
  LayerTensor tensor = operand == gemm.getLhsMutable() ? left : right;
  if (layer.recipe.getKind() != RecipeKind::Mxfp8 || tensor == LayerTensor::Weight)
    return nullptr;
  return layer.getCopyType(tensor, operand.get().getType(), Direction::Rowwise)
      .withGroups(0, false);
}

static Value getRowCodes(Value decoded) {
  auto decode = decoded.getDefiningOp<DequantizeOp>();
  if (!decode)
    return nullptr;
  QuantizedType type = decode.getInput().getType();
  bool isLines = isa<Float8E8M0FNUType>(type.getScaleType()) && type.getBlockRows() == 1;
  return isLines && !type.isGrouped() ? decode.getInput() : Value();
}

Value te::findRowCodes(OpOperand &operand, const Layers &layers) {
  return getRowCodesType(operand, layers) ? getRowCodes(operand.get()) : Value();
}

/// Leaves the signature to the caller. `boundary` is null unless the step is joined.
static void quantizeArgument(BlockArgument argument, QuantizedType type, BeginBackwardOp boundary) {
  auto function = cast<func::FuncOp>(argument.getOwner()->getParentOp());
  auto builder = OpBuilder::atBlockBegin(argument.getOwner());
  if (function.getArgAttr(argument.getArgNumber(), kBackwardAttr))
    builder.setInsertionPointAfter(boundary);
  Type decoded = argument.getType();
  argument.setType(type);
  auto decode = DequantizeOp::create(builder, argument.getLoc(), decoded, argument, Value());
  argument.replaceAllUsesExcept(decode, decode);
}

static LogicalResult quantizeArguments(ModuleOp module, const Layers &layers,
                                       ArrayRef<std::string> names) {
  llvm::StringSet<> wanted(llvm::from_range, names), found;
  BeginBackwardOp boundary = findBoundary(module);
  for (GroupedGemmOp gemm : getAllOps<GroupedGemmOp>(module)) {
    for (OpOperand &operand : gemm->getOpOperands()) {
      auto argument = dyn_cast<BlockArgument>(operand.get());
      QuantizedType type = getRowCodesType(operand, layers);
      if (!argument || !type || !wanted.contains(getEntryValue(argument).name))
        continue;
      found.insert(getEntryValue(argument).name);
      quantizeArgument(argument, type, boundary);
    }
  }
  llvm::for_each(module.getOps<func::FuncOp>(), updateSignature);
  for (const std::string &name : names)
    if (!found.contains(name))
      return emitError(module.getBody()->front().getLoc())
             << "row-quantized names '" << name
             << "', but that must be an argument that a grouped layer under mxfp8 takes as its "
                "input, or as its output's gradient";
  return success();
}

LogicalResult te::acceptRowCodes(ModuleOp module, const Layers &layers,
                                 ArrayRef<std::string> names) {
  if (failed(quantizeArguments(module, layers, names)))
    return failure();
  // By what was decoded whole, and the table.
  DenseMap<std::pair<Value, Value>, Value> decoded;
  auto decodeInGroups = [&](OpOperand &operand, Value groups) {
    Value whole = operand.get();
    Value &known = decoded[{whole, groups}];
    OpBuilder builder(operand.getOwner());
    if (!known)
      known = DequantizeOp::create(builder, whole.getLoc(), whole.getType(), getRowCodes(whole),
                                   groups);
    operand.set(known);
  };
  module.walk([&](Operation *op) {
    if (auto sum = dyn_cast<GroupedColumnSumOp>(op); sum && getRowCodes(sum.getInput()))
      decodeInGroups(sum.getInputMutable(), sum.getGroups());
    for (OpOperand &operand : op->getOpOperands())
      if (findRowCodes(operand, layers))
        decodeInGroups(operand, cast<GroupedGemmOp>(op).getGroups());
  });
  return success();
}
