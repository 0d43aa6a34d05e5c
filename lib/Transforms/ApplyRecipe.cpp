#include "lib/Transforms/DelayedState.h"
#include "lib/Transforms/JoinedStep.h"
#include "lib/Transforms/Ports.h"
#include "lib/Transforms/RoundingPoints.h"
#include "te/Transforms/Passes.h"
#include "llvm/ADT/StringExtras.h"

namespace mlir::te {
#define GEN_PASS_DEF_APPLYRECIPEPASS
#include "te/Transforms/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;

constexpr StringLiteral kRoundingSeed = "rounding_seed";
/// Far from the streams of dropout, in case a caller gives both the same seed.
constexpr uint64_t kFirstRoundingStream = 1 << 16;

static bool roundsStochastically(const Layer &layer, LayerTensor tensor) {
  return layer.isNvfp4() && layer.recipe.getStochasticRounding() &&
         layer.isQuantized(GemmRole::Dgrad) && tensor == LayerTensor::GradOutput;
}

static RankedTensorType withElementType(Value value, Type element) {
  return getTensorType(getShape(value.getType()), element);
}

/// Makes the producer of `value` give FP32, and rounds that for its users.
static void widen(Value value, bool forBiasGradient) {
  OpBuilder builder(value.getContext());
  builder.setInsertionPointAfterValue(value);
  auto rounded = ConvertOp::create(builder, value.getLoc(), value.getType(), value);
  value.setType(withElementType(value, builder.getF32Type()));
  value.replaceUsesWithIf(rounded, [&](OpOperand &use) {
    return use.getOwner() != rounded && !(forBiasGradient && isa<ColumnSumOp>(use.getOwner()));
  });
}

namespace {
class GemmQuantizer {
public:
  GemmQuantizer(const Layers &layers, DelayedState &state) : layers(layers), state(state) {}

  /// `gemms` are in the order of a JoinedStep.
  void run(ArrayRef<GemmOp> gemms);

private:
  /// The operands of a te.quantize.
  struct Cast {
    Value input, scale;
  };

  const Layer &getLayer(GemmOp gemm) const { return layers.find(gemm.getLayerAttr())->second; }
  void placeRoundings(ArrayRef<GemmOp> gemms);
  Cast createCast(ImplicitLocOpBuilder &builder, OpOperand &operand, LayerTensor tensor);
  Value getSeed(ImplicitLocOpBuilder &builder);
  Value quantizeBlocks(ImplicitLocOpBuilder &builder, OpOperand &operand, LayerTensor tensor,
                       QuantizedType type);
  Value quantize(ImplicitLocOpBuilder &builder, OpOperand &operand, LayerTensor tensor,
                 Direction direction);
  void replace(GemmOp gemm);
  void keepUnquantized(GemmOp gemm);

  const Layers &layers;
  DelayedState &state;
  DenseMap<OpOperand *, Unrounded> unrounded;
  /// So that a tensor is scaled and recorded once, however many GEMMs of its layer read it.
  DenseMap<std::tuple<Value, StringAttr, LayerTensor>, Cast> casts;
  /// The copy of each operand that a forward product read.
  DenseMap<std::tuple<Value, StringAttr, LayerTensor>, Value> forwardCopies;
  /// By input, and whether it is transformed first.
  DenseMap<std::pair<Value, unsigned>, Value> amaxes;
  DenseMap<Block *, Value> seeds;
  uint64_t nextStream = kFirstRoundingStream;
};
} // namespace

void GemmQuantizer::placeRoundings(ArrayRef<GemmOp> gemms) {
  auto isQuantizedGemm = [&](Operation *op) {
    auto gemm = dyn_cast<GemmOp>(op);
    return gemm && getLayer(gemm).isQuantized(gemm.getRole());
  };
  // Every decision comes before any change, since the rules look at neighbouring ops.
  llvm::MapVector<Value, bool> widened;
  for (GemmOp gemm : llvm::make_filter_range(gemms, isQuantizedGemm)) {
    for (OpOperand *operand : {&gemm.getLhsMutable(), &gemm.getRhsMutable()}) {
      Unrounded readers =
          getUnroundedReaders(operand->get(), getLayer(gemm).recipe, isQuantizedGemm);
      unrounded[operand] = readers;
      if (readers.amax || readers.codes || readers.biasGradient)
        widened[operand->get()] |= readers.biasGradient;
    }
  }
  for (auto [value, forBiasGradient] : widened)
    widen(value, forBiasGradient);
}

static Value read(OpOperand &operand, bool isUnrounded) {
  return isUnrounded ? operand.get().getDefiningOp<ConvertOp>().getInput() : operand.get();
}

GemmQuantizer::Cast GemmQuantizer::createCast(ImplicitLocOpBuilder &builder, OpOperand &operand,
                                              LayerTensor tensor) {
  auto gemm = cast<GemmOp>(operand.getOwner());
  const Layer &layer = getLayer(gemm);
  Unrounded readers = unrounded.at(&operand);
  Type scalar = getTensorType({}, builder.getF32Type());
  Value amax = AmaxOp::create(builder, scalar, read(operand, readers.amax));
  Value input = read(operand, readers.codes);
  if (layer.isDelayed())
    return {input, state.recordAndRead(builder, gemm.getLayerAttr(), tensor, amax)};
  return {input, ComputeScaleOp::create(builder, scalar, amax, layer.getFormat(tensor),
                                        layer.getEpsilon(tensor), layer.getPowerOfTwo(tensor))};
}

Value GemmQuantizer::getSeed(ImplicitLocOpBuilder &builder) {
  Value &seed = seeds[builder.getBlock()];
  if (!seed)
    seed = addArgument(cast<func::FuncOp>(builder.getBlock()->getParentOp()),
                       getTensorType(Dim{2}, builder.getI64Type()), kRoundingSeed, Role::Input);
  return seed;
}

Value GemmQuantizer::quantizeBlocks(ImplicitLocOpBuilder &builder, OpOperand &operand,
                                    LayerTensor tensor, QuantizedType type) {
  auto gemm = cast<GemmOp>(operand.getOwner());
  const Layer &layer = getLayer(gemm);
  // The transform cancels only in a product that sums over the rows of both operands.
  bool hadamard = layer.isNvfp4() && layer.recipe.getHadamard() &&
                  gemm.getRole() == GemmRole::Wgrad &&
                  gemm.getLhsDirection() == Direction::Columnwise &&
                  gemm.getRhsDirection() == Direction::Columnwise;
  Value amax;
  if (type.isFp4()) {
    Value source = read(operand, unrounded.at(&operand).amax);
    Value &known = amaxes[{source, hadamard}];
    if (!known)
      known = AmaxOp::create(builder, getTensorType({}, builder.getF32Type()), source, hadamard);
    amax = known;
  }
  Value seed = roundsStochastically(layer, tensor) ? getSeed(builder) : Value();
  return BlockQuantizeOp::create(builder, type, /*counts=*/Type(), operand.get(), amax, seed,
                                 seed ? nextStream++ : 0, layer.getEpsilon(tensor),
                                 layer.getPowerOfTwo(tensor), hadamard)
      .getCopy();
}

Value GemmQuantizer::quantize(ImplicitLocOpBuilder &builder, OpOperand &operand, LayerTensor tensor,
                              Direction direction) {
  auto gemm = cast<GemmOp>(operand.getOwner());
  QuantizedType type = getLayer(gemm).getCopyType(tensor, operand.get().getType(), direction);
  if (!type.isPerTensor())
    return quantizeBlocks(builder, operand, tensor, type);
  Cast &known = casts[{operand.get(), gemm.getLayerAttr(), tensor}];
  if (!known.scale)
    known = createCast(builder, operand, tensor);
  return QuantizeOp::create(builder, type, known.input, known.scale).getResult(0);
}

void GemmQuantizer::replace(GemmOp gemm) {
  ImplicitLocOpBuilder builder(gemm.getLoc(), gemm);
  auto [left, right] = getLayer(gemm).getOperands(gemm.getRole());
  Value lhs = quantize(builder, gemm.getLhsMutable(), left, gemm.getLhsDirection());
  Value rhs = quantize(builder, gemm.getRhsMutable(), right, gemm.getRhsDirection());
  if (gemm.getRole() == GemmRole::Fprop) {
    forwardCopies[{gemm.getLhs(), gemm.getLayerAttr(), left}] = lhs;
    forwardCopies[{gemm.getRhs(), gemm.getLayerAttr(), right}] = rhs;
  }
  // An FP8 GEMM adds no FP32 bias.
  Value bias = gemm.getBias();
  if (bias && getElementType(bias.getType()).isF32())
    bias = ConvertOp::create(builder, withElementType(bias, builder.getBF16Type()), bias);
  gemm.replaceAllUsesWith(ScaledGemmOp::create(builder, gemm.getType(), gemm.getRole(), lhs, rhs,
                                               bias, gemm.getLayer(),
                                               getLayer(gemm).hasFastAccumulation(gemm.getRole()))
                              .getResult());
  gemm.erase();
}

void GemmQuantizer::keepUnquantized(GemmOp gemm) {
  const Layer &layer = getLayer(gemm);
  // Keep-bf16 has overruled the op's own recipe, or that has been applied to the forward product.
  if (gemm.getRecipe())
    gemm.setRecipeAttr(RecipeAttr::get(gemm.getContext(), RecipeKind::Bf16));
  if (layer.recipe.getBackward() != BackwardOperands::Dequantized)
    return;
  ImplicitLocOpBuilder builder(gemm.getLoc(), gemm);
  auto decode = [&](OpOperand &operand, LayerTensor tensor) {
    if (Value copy = forwardCopies.lookup({operand.get(), gemm.getLayerAttr(), tensor}))
      operand.set(
          DequantizeOp::create(builder, operand.get().getType(), copy, /*blocks_only=*/false));
  };
  auto [left, right] = layer.getOperands(gemm.getRole());
  decode(gemm.getLhsMutable(), left);
  decode(gemm.getRhsMutable(), right);
}

void GemmQuantizer::run(ArrayRef<GemmOp> gemms) {
  placeRoundings(gemms);
  for (GemmOp gemm : gemms) {
    if (getLayer(gemm).isQuantized(gemm.getRole()))
      replace(gemm);
    else
      keepUnquantized(gemm);
  }
}

/// Fails unless every grouped layer stays in BF16.
static LogicalResult keepGroupedLayers(ModuleOp module, const Layers &layers) {
  llvm::MapVector<StringRef, GroupedGemmOp> refused;
  module.walk([&](GroupedGemmOp gemm) {
    Layer layer = layers.lookup(gemm.getLayerAttr());
    if (layer.isQuantized())
      refused.try_emplace(gemm.getLayer(), gemm);
    else if (gemm.getRecipe())
      gemm.setRecipeAttr(layer.recipe);
  });
  if (refused.empty())
    return success();
  return emitError(refused.front().second.getLoc())
         << "grouped layers cannot be quantized yet; use --recipe bf16, or --keep-bf16 "
         << llvm::join(llvm::make_first_range(refused), ",");
}

static LogicalResult verifyApplicable(ModuleOp module, const Layers &layers) {
  bool needsSeed = llvm::any_of(llvm::make_second_range(layers), [](const Layer &layer) {
    return roundsStochastically(layer, LayerTensor::GradOutput);
  });
  for (auto entry : module.getOps<func::FuncOp>()) {
    if (needsSeed && hasPort(entry, kRoundingSeed))
      return entry.emitError() << "stochastic rounding adds a port named \"" << kRoundingSeed
                               << "\", but the program has one; rename it";
    for (auto gemm : entry.getOps<GemmOp>())
      if (gemm.getAlpha() && layers.lookup(gemm.getLayerAttr()).isQuantized())
        return gemm.emitOpError() << "has an alpha, so it cannot be quantized; keep "
                                  << gemm.getLayerAttr() << " in BF16";
  }
  return success();
}

namespace {
struct ApplyRecipe : te::impl::ApplyRecipePassBase<ApplyRecipe> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(apply(getOperation())))
      signalPassFailure();
  }

  /// Null, after a diagnostic, if the options do not make a recipe.
  RecipeAttr getDefaultRecipe() {
    Builder builder(&getContext());
    FloatAttr leastAmax = epsilon != 0 ? builder.getF64FloatAttr(epsilon) : FloatAttr();
    // A setting that has its default value is left out.
    auto setting = [](const auto &option, auto standard) {
      return option.hasValue() && option != standard ? std::optional(option.getValue())
                                                     : std::nullopt;
    };
    return RecipeAttr::getChecked(
        [&] { return emitError(builder.getUnknownLoc()); }, &getContext(), recipe.getValue(),
        setting(format, RecipeAttr::getDefaultFormat(recipe)), margin.getValue(),
        history.getValue(), algorithm.getValue(), leastAmax,
        setting(powerOfTwo, RecipeAttr::getDefaultPowerOfTwo(recipe)),
        setting(squareWeights, RecipeAttr::getDefaultSquareWeights(recipe)), hadamard.getValue(),
        stochasticRounding.getValue(), /*input=*/ScalingAttr(), /*weight=*/ScalingAttr(),
        /*gradient=*/ScalingAttr(),
        /*square_inputs=*/false, /*square_gradients=*/false, /*fast_fprop=*/true,
        /*fast_dgrad=*/false, /*fast_wgrad=*/false, BackwardOperands::Quantized);
  }

  LogicalResult apply(ModuleOp module) {
    RecipeAttr defaultRecipe = getDefaultRecipe();
    if (!defaultRecipe || failed(verifyProgram(module)))
      return failure();
    FailureOr<Layers> layers = collectLayers(module, defaultRecipe, *keepBf16);
    if (failed(layers) || failed(keepGroupedLayers(module, *layers)) ||
        failed(verifyApplicable(module, *layers)))
      return failure();
    FailureOr<DelayedState> state = DelayedState::create(module, *layers);
    if (failed(state))
      return failure();

    JoinedStep step(module);
    GemmQuantizer(*layers, *state).run(step.getOps<GemmOp>());
    state->finish(module);
    return success();
  }
};
} // namespace
