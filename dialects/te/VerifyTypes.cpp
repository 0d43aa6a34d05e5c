// Verifiers of the attributes and the quantized type.

#include "dialects/te/Verify.h"
#include "te/Support/Limits.h"

using namespace mlir;
using namespace mlir::te;

LogicalResult DimsAttr::verify(EmitError emitError, ArrayRef<StringAttr> names,
                               ArrayRef<int64_t> bounds) {
  // C1
  if (names.empty() || names.size() != bounds.size() ||
      llvm::any_of(names, [](StringAttr name) { return name.empty(); }))
    return emitError() << "#te.dims must list names with their bounds, as in <batch: 8>";
  for (auto [name, bound] : llvm::zip(names, bounds)) {
    // C2
    if (bound < 1)
      return emitError() << "the bound of " << name << " is " << bound << ", but must be positive";
    // C3
    int64_t first = bounds[llvm::find(names, name) - names.begin()];
    if (bound != first)
      return emitError() << "dimension " << name << " has the bounds " << first << " and " << bound
                         << "; give it one bound, or use two names";
  }
  return success();
}

LogicalResult RecipeAttr::verify(EmitError emitError, RecipeKind kind,
                                 std::optional<Fp8Format> format, int64_t margin, int64_t history,
                                 AmaxAlgorithm algorithm, FloatAttr epsilon,
                                 std::optional<bool> powerOfTwo, std::optional<bool> squareWeights,
                                 bool hadamard, bool stochasticRounding, ScalingAttr input,
                                 ScalingAttr weight, ScalingAttr gradient, bool squareInputs,
                                 bool squareGradients, bool fastFprop, bool fastDgrad,
                                 bool fastWgrad, BackwardOperands backward, bool /*teExact*/) {
  // C1
  using enum RecipeKind;
  struct Setting {
    StringRef name;
    bool isSet;
    SmallVector<RecipeKind, 4> readers;
  };
  for (const Setting &setting :
       {Setting{"format", format.has_value(), {Delayed, Current, Block, Mxfp8}},
        Setting{"margin", margin != 0, {Delayed}}, Setting{"history", history != 1024, {Delayed}},
        Setting{"algorithm", algorithm != AmaxAlgorithm::Max, {Delayed}},
        Setting{"epsilon", bool(epsilon), {Current, Block}},
        Setting{"power_of_two", powerOfTwo.has_value(), {Current, Block}},
        Setting{"input", bool(input), {Current, Block}},
        Setting{"weight", bool(weight), {Current, Block}},
        Setting{"gradient", bool(gradient), {Current, Block}},
        Setting{"square_weights", squareWeights.has_value(), {Block, Mxfp8, Nvfp4}},
        Setting{"square_inputs", squareInputs, {Block}},
        Setting{"square_gradients", squareGradients, {Block}},
        Setting{"fast_fprop", !fastFprop, {Delayed, Current}},
        Setting{"fast_dgrad", fastDgrad, {Delayed, Current}},
        Setting{"fast_wgrad", fastWgrad, {Delayed, Current}},
        Setting{
            "backward", backward != BackwardOperands::Quantized, {Current, Block, Mxfp8, Nvfp4}},
        Setting{"hadamard", !hadamard, {Nvfp4}},
        Setting{"stochastic_rounding", !stochasticRounding, {Nvfp4}}})
    if (setting.isSet && !llvm::is_contained(setting.readers, kind))
      return emitError() << "the " << stringifyRecipeKind(kind) << " recipe has no " << setting.name
                         << "; leave it out, or use the "
                         << stringifyRecipeKind(setting.readers.front()) << " recipe";
  // C2
  if (margin < 0 || margin > 64)
    return emitError() << "margin is " << margin << ", but must be from 0 to 64";
  // C3
  if (history < 1 || history > limits::kHistory)
    return emitError() << "history is " << history << ", but must be from 1 to "
                       << limits::kHistory;
  // C4
  auto getOwn = [](ScalingAttr scaling) { return scaling ? scaling.getEpsilon() : FloatAttr(); };
  for (FloatAttr least : {epsilon, getOwn(input), getOwn(weight), getOwn(gradient)})
    if (least && failed(verifyEpsilon(emitError, float(least.getValueAsDouble()))))
      return failure();
  // C5
  if (int(squareInputs) + int(squareWeights.value_or(true)) + int(squareGradients) > 1)
    return emitError() << "only one of square_inputs, square_weights and square_gradients can be "
                          "set, and square_weights is by default";
  return success();
}

LogicalResult AttentionConfigAttr::verify(EmitError emitError, int64_t heads, int64_t kvHeads,
                                          bool causal, bool /*bottomRight*/, int64_t windowLeft,
                                          int64_t windowRight, FloatAttr scale, FloatAttr dropout) {
  // C1
  if (heads < 1 || kvHeads < 1 || heads % kvHeads != 0)
    return emitError() << "heads is " << heads << ", but must be a positive multiple of kv_heads, "
                       << "which is " << kvHeads;
  // C2
  if (std::min(windowLeft, windowRight) < -1)
    return emitError() << "a window reaches " << std::min(windowLeft, windowRight)
                       << " tokens, but must reach at least 0; -1 leaves it open";
  if (causal && windowRight > 0)
    return emitError() << "window_right is " << windowRight
                       << ", but causal attention sees no later token; drop one of the two";
  // C3
  if (scale && !std::isfinite(float(scale.getValueAsDouble())))
    return emitError() << "scale is " << scale.getValueAsDouble() << ", but must be finite in FP32";
  // C4
  float rate = dropout ? float(dropout.getValueAsDouble()) : 0;
  if (!(rate >= 0 && rate < 1))
    return emitError() << "dropout is " << rate << ", but must be at least 0 and below 1";
  return success();
}

/// C1 and C2 of !te.groups. `rows` is a tensor type whose shape ends in `columns` other dimensions.
static LogicalResult verifyGroupCount(EmitError emitError, int64_t count, RankedTensorType rows,
                                      size_t columns) {
  if (count < 1)
    return emitError() << "there are " << count << " groups, but there must be at least one";
  if (count > limits::kGroups)
    return emitError() << "there are " << count << " groups, but the limit is " << limits::kGroups
                       << "; split the layer";
  if (failed(verifyBounded(emitError, rows)))
    return failure();
  int64_t bound = getMaxElements(ArrayRef<Dim>(getShape(rows)).drop_back(columns));
  if (count >= (INT32_MAX - bound) / kGroupTileRows)
    return emitError() << count << " groups lie in up to " << bound
                       << " rows, but rows are counted in 32 bits; lower the bounds";
  return success();
}

LogicalResult GroupsType::verify(EmitError emitError, int64_t count, RankedTensorType rows) {
  return verifyGroupCount(emitError, count, rows, /*columns=*/0);
}

LogicalResult QuantizedType::verify(EmitError emitError, RankedTensorType codes,
                                    Direction direction, ArrayRef<int64_t> block, Type scaleType,
                                    bool swizzled, int64_t groups, bool stacked) {
  // C1
  Type format = codes.getElementType();
  if (!isa<Float8E4M3FNType, Float8E5M2Type, Float4E2M1FNType>(format) || codes.getRank() == 0)
    return emitError() << "codes are " << codes
                       << ", but must be f8E4M3FN, f8E5M2 or f4E2M1FN with at least one dimension";
  // C7
  if (swizzled && scaleType.isF32())
    return emitError() << "f32 scales are swizzled, but only 8-bit scales can be";
  // C8
  if (stacked && (codes.getRank() != 3 || !codes.hasStaticShape() || groups != codes.getDimSize(0)))
    return emitError() << "codes are " << codes
                       << ", but stacked ones must be [groups, rows, columns], all fixed";
  if (groups != 0 && failed(verifyGroupCount(emitError, groups, codes, /*columns=*/1)))
    return failure();
  // C9
  if (groups != 0 && swizzled && isa<Float4E2M1FNType>(format))
    return emitError() << "grouped 4-bit codes have swizzled scales, but only MXFP8 can";
  if (block.empty()) {
    // C4
    if (!scaleType.isF32())
      return emitError() << "a tensor's single scale is " << scaleType << ", but must be f32";
    // C5
    if (isa<Float4E2M1FNType>(format))
      return emitError() << "4-bit codes need block scales, such as 1x16xf8E4M3FN";
    return success();
  }
  // C2
  if (block.size() != 2 || block[0] < 1 || block[1] < 1)
    return emitError() << "block has the sizes [" << block
                       << "], but must have two positive ones, as in 1x32";
  // C3
  int64_t across = direction == Direction::Rowwise ? block[0] : block[1];
  if (across != 1 && block[0] != block[1])
    return emitError() << "block is " << block[0] << "x" << block[1] << ", but a "
                       << stringifyDirection(direction) << " block must be square or "
                       << (direction == Direction::Rowwise ? "1xN" : "Nx1");
  // C4
  if (!isa<Float32Type, Float8E8M0FNUType, Float8E4M3FNType>(scaleType))
    return emitError() << "block scales are " << scaleType
                       << ", but must be f32, f8E8M0FNU or f8E4M3FN";
  // C5
  if (isa<Float4E2M1FNType>(format) != isa<Float8E4M3FNType>(scaleType))
    return emitError() << format << " codes have " << scaleType
                       << " scales, but f4E2M1FN codes and f8E4M3FN scales go together";
  // C6
  bool isMicroscaled = isa<Float8E8M0FNUType>(scaleType);
  int64_t length = scaleType.isF32() ? 128 : (isMicroscaled ? 32 : 16);
  if (std::max(block[0], block[1]) != length)
    return emitError() << "block is " << block[0] << "x" << block[1] << ", but " << scaleType
                       << " scales take lines or squares of " << length;
  return success();
}
