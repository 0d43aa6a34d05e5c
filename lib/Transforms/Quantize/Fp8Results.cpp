#include "Fp8Results.h"

using namespace mlir;
using namespace mlir::te;

FailureOr<SmallVector<Fp8Result>> te::takeFp8Results(ModuleOp module, const Layers &layers,
                                                     DelayedState &state) {
  auto forward = module.lookupSymbol<func::FuncOp>(kForwardEntry);
  SmallVector<Fp8Result> results;
  if (!forward)
    return results;
  DenseMap<StringAttr, int64_t> outputSlots;
  auto take = [&](Attribute mark, const EntryValue &entryValue) -> LogicalResult {
    if (!mark)
      return success();
    auto name = cast<StringAttr>(mark);
    auto emitError = [&] {
      return mlir::emitError(forward.getLoc())
             << entryValue.name << " asks for an FP8 result of layer " << name << ", but ";
    };
    if (!layers.contains(name))
      return emitError() << "the program has no such layer";
    Layer layer = layers.lookup(name);
    if (!layer.isQuantized())
      return success();
    if (layer.groups)
      return emitError() << "that layer is grouped; name a dense one";
    // A layer gets both slots or neither, so that callers have only two layouts of the state.
    if (layer.isDelayed() && !outputSlots.contains(name)) {
      outputSlots[name] = state.addSlot(name.getValue() + ".output", layer, LayerTensor::Input);
      state.addSlot(name.getValue() + ".grad_input", layer, LayerTensor::GradOutput);
    }
    int64_t slot = outputSlots.lookup(name);
    if (entryValue.role == Role::Output)
      results.push_back({entryValue.name.str(), layer, LayerTensor::Input, slot});
    else
      results.push_back({getGradientName(entryValue), layer, LayerTensor::GradOutput, slot + 1});
    return success();
  };
  auto key = StringAttr::get(module.getContext(), kFp8ResultAttr);
  for (unsigned index : llvm::seq(forward.getNumResults()))
    if (failed(take(forward.removeResultAttr(index, key), getEntryResult(forward, index))))
      return failure();
  for (unsigned index : llvm::seq(forward.getNumArguments()))
    if (failed(take(forward.removeArgAttr(index, key), getEntryArgument(forward, index))))
      return failure();
  return results;
}

static void castResult(EntryPoint entry, OpOperand &returned, const Fp8Result &result,
                       DelayedState &state) {
  Value value = returned.get();
  const Layer &layer = result.layer;
  ImplicitLocOpBuilder builder(value.getLoc(), entry.getEnd());
  // The scale is known beforehand, so the product is not rounded on its way.
  if (layer.isDelayed() && value.getDefiningOp<ScaledGemmOp>() && value.hasOneUse())
    value.setType(withElementType(value.getType(), builder.getF32Type()));
  Type type = getPerGroupType(builder.getContext(), 0);
  QuantizedType copy = layer.getCopyType(result.like, value.getType(), Direction::Rowwise);
  if (!copy.isPerTensor()) {
    Value amax = copy.isFp4() ? Value(AmaxOp::create(builder, type, value, Value())) : Value();
    auto cast = BlockQuantizeOp::create(
        builder, copy, /*counts=*/Type(), value, amax,
        /*seed=*/Value(), /*groups=*/Value(), /*stream=*/0, layer.getEpsilon(result.like),
        layer.getPowerOfTwo(result.like), /*hadamard=*/false, layer.castsInfinityToNan());
    returned.set(cast.getCopy());
    return;
  }
  auto amax = AmaxOp::create(builder, type, value, Value());
  Value scaling = layer.getScalingAmax(builder, amax);
  Value scale = layer.isDelayed() ? state.recordAndRead(builder, entry, result.slot, amax, scaling)
                                  : layer.computeScale(builder, result.like, scaling);
  returned.set(QuantizeOp::create(builder, copy, value, scale, /*groups=*/Value(),
                                  layer.castsInfinityToNan())
                   .getResult(0));
}

void te::castFp8Results(ModuleOp module, ArrayRef<Fp8Result> results, DelayedState &state) {
  llvm::StringMap<const Fp8Result *> byName;
  for (const Fp8Result &result : results)
    byName[result.name] = &result;
  for (EntryPoint entry : getEntryPoints(module)) {
    for (unsigned index : entry.getResultIndices())
      if (const Fp8Result *result = byName.lookup(getEntryResult(entry.getFunction(), index).name))
        castResult(entry, entry.getFunction().front().back().getOpOperand(index), *result, state);
    updateSignature(entry.getFunction());
  }
}
