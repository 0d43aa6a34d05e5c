#include "DelayedState.h"
#include "Fp8Results.h"
#include "RoundingPoints.h"
#include "RowCodes.h"
#include "Transfers.h"
#include "lib/Transforms/Autodiff/Step.h"
#include "te/Transforms/Decompose.h"
#include "te/Transforms/EntryValues.h"
#include "te/Transforms/Passes.h"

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

/// Makes the producer of `value` give FP32, and rounds that for its users.
static void widen(Value value, bool forBiasGradient) {
  OpBuilder builder(value.getContext());
  builder.setInsertionPointAfterValue(value);
  auto rounded = ConvertOp::create(builder, value.getLoc(), value.getType(), value);
  value.setType(withElementType(value.getType(), builder.getF32Type()));
  value.replaceUsesWithIf(rounded, [&](OpOperand &use) {
    return use.getOwner() != rounded &&
           !(forBiasGradient && isa<ColumnSumOp, GroupedColumnSumOp>(use.getOwner()));
  });
}

static SmallVector<GemmOpInterface> getGemms(EntryPoint entry) {
  SmallVector<GemmOpInterface> gemms;
  for (Operation &op : entry.getOps())
    if (GemmOpInterface gemm = asFloatGemm(&op))
      gemms.push_back(gemm);
  return gemms;
}

/// The table that cuts `tensor` of a GEMM. Stacked weights need none.
static Value getTable(GemmOpInterface gemm, LayerTensor tensor) {
  return tensor == LayerTensor::Weight ? Value() : gemm.getGroups();
}

namespace {
class GemmQuantizer {
public:
  GemmQuantizer(const Layers &layers, DelayedState &state, const GatheredOperands &gathered)
      : layers(layers), state(state), gathered(gathered) {}

  /// The step must be joined.
  void run(ModuleOp module);

private:
  /// The operands of a te.quantize.
  struct Cast {
    Value input, scale;
  };

  /// An operand as the tensor of a layer, with its table.
  using Use = std::tuple<Value, StringAttr, LayerTensor, Value>;
  static Use getUse(OpOperand &operand, LayerTensor tensor) {
    auto gemm = cast<GemmOpInterface>(operand.getOwner());
    return {operand.get(), gemm.getLayerAttr(), tensor, getTable(gemm, tensor)};
  }

  const Layer &getLayer(GemmOpInterface gemm) const {
    return layers.find(gemm.getLayerAttr())->second;
  }
  bool isQuantized(GemmOpInterface gemm) const {
    return getLayer(gemm).isQuantized(gemm.getRole());
  }
  void placeRoundings(ArrayRef<GemmOpInterface> gemms);
  Cast createCast(ImplicitLocOpBuilder &builder, OpOperand &operand, LayerTensor tensor);
  Value getSeed(Builder &builder);
  Value quantizeBlocks(ImplicitLocOpBuilder &builder, OpOperand &operand, LayerTensor tensor,
                       QuantizedType type);
  Value quantize(ImplicitLocOpBuilder &builder, OpOperand &operand, LayerTensor tensor,
                 Direction direction);
  void replace(GemmOpInterface gemm);
  void keepUnquantized(GemmOpInterface gemm);

  const Layers &layers;
  DelayedState &state;
  const GatheredOperands &gathered;
  DenseMap<OpOperand *, Unrounded> unrounded;
  /// So that a tensor is scaled and recorded once, however many GEMMs of its layer read it.
  DenseMap<Use, Cast> casts;
  /// The copy of each operand that a forward product read.
  DenseMap<Use, Value> forwardCopies;
  /// By input, table, type, and whether the input is transformed first.
  DenseMap<std::tuple<Value, Value, Type, unsigned>, Value> amaxes;
  /// The entry point whose GEMMs are being replaced, and its seed once it has one.
  EntryPoint entry = func::FuncOp();
  Value roundingSeed;
  uint64_t nextStream = kFirstRoundingStream;
};
} // namespace

void GemmQuantizer::placeRoundings(ArrayRef<GemmOpInterface> gemms) {
  auto isQuantizedGemm = [&](Operation *op) {
    GemmOpInterface gemm = asFloatGemm(op);
    return gemm && isQuantized(gemm);
  };
  // Every decision comes before any change, since the rules look at neighbouring ops.
  llvm::MapVector<Value, bool> widened;
  for (GemmOpInterface gemm : gemms) {
    if (!isQuantized(gemm))
      continue;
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
  auto gemm = cast<GemmOpInterface>(operand.getOwner());
  const Layer &layer = getLayer(gemm);
  Unrounded readers = unrounded.at(&operand);
  Type type = getPerGroupType(builder.getContext(), layer.groups);
  auto amax = AmaxOp::create(builder, type, read(operand, readers.amax), getTable(gemm, tensor));
  Value input = read(operand, readers.codes);
  Value wholeAmax = gathered.reduceAmax(builder, operand, layer.getScalingAmax(builder, amax));
  if (!layer.isDelayed())
    return {input, layer.computeScale(builder, tensor, wholeAmax)};
  int64_t slot = state.getSlot(gemm.getLayerAttr(), tensor, layer.groups);
  return {input, state.recordAndRead(builder, entry, slot, amax, wholeAmax)};
}

Value GemmQuantizer::getSeed(Builder &builder) {
  if (!roundingSeed)
    roundingSeed =
        addArgument(entry, getTensorType(Dim{2}, builder.getI64Type()), kRoundingSeed, Role::Input);
  return roundingSeed;
}

Value GemmQuantizer::quantizeBlocks(ImplicitLocOpBuilder &builder, OpOperand &operand,
                                    LayerTensor tensor, QuantizedType type) {
  auto gemm = cast<GemmOpInterface>(operand.getOwner());
  const Layer &layer = getLayer(gemm);
  // The transform cancels only in a product that sums over the rows of both operands.
  bool hadamard = layer.isNvfp4() && layer.recipe.getHadamard() &&
                  gemm.getRole() == GemmRole::Wgrad &&
                  gemm.getLhsDirection() == Direction::Columnwise &&
                  gemm.getRhsDirection() == Direction::Columnwise;
  Value amax, table = getTable(gemm, tensor);
  if (type.isFp4()) {
    Value source = read(operand, unrounded.at(&operand).amax);
    Type perGroup = getPerGroupType(builder.getContext(), layer.groups);
    Value &known = amaxes[{source, table, perGroup, hadamard}];
    if (!known)
      known = AmaxOp::create(builder, perGroup, source, table, hadamard);
    amax = gathered.reduceAmax(builder, operand, known);
  }
  Value seed = roundsStochastically(layer, tensor)
                   ? gathered.getOwnSeed(builder, operand, getSeed(builder))
                   : Value();
  return BlockQuantizeOp::create(builder, type, /*counts=*/Type(), operand.get(), amax, seed, table,
                                 seed ? nextStream++ : 0, layer.getEpsilon(tensor),
                                 layer.getPowerOfTwo(tensor), hadamard, layer.castsInfinityToNan())
      .getCopy();
}

Value GemmQuantizer::quantize(ImplicitLocOpBuilder &builder, OpOperand &operand, LayerTensor tensor,
                              Direction direction) {
  auto gemm = cast<GemmOpInterface>(operand.getOwner());
  QuantizedType type = getLayer(gemm).getCopyType(tensor, operand.get().getType(), direction);
  if (Value codes = findRowCodes(operand, layers)) {
    if (direction == Direction::Rowwise)
      return codes;
    // Requantized codes are E4M3, whatever arrived.
    type = type.withCodes(withElementType(codes.getType(), builder.getType<Float8E4M3FNType>()));
  }
  if (!type.isPerTensor())
    return gathered.gather(builder, operand, quantizeBlocks(builder, operand, tensor, type));
  Cast &known = casts[getUse(operand, tensor)];
  if (!known.scale)
    known = createCast(builder, operand, tensor);
  auto encode = [&](QuantizedType copy) {
    auto quantize = QuantizeOp::create(builder, copy, known.input, known.scale,
                                       getTable(gemm, tensor), getLayer(gemm).castsInfinityToNan());
    return gathered.gather(builder, operand, quantize.getResult(0));
  };
  if (!gathered.getRanks(operand) || direction == Direction::Rowwise)
    return encode(type);
  // Under one scale both copies have the same codes, so only one has to travel.
  return turnCodes(builder, encode(QuantizedType::get(type.getCodes(), Direction::Rowwise)),
                   known.scale, type);
}

void GemmQuantizer::replace(GemmOpInterface gemm) {
  ImplicitLocOpBuilder builder(gemm->getLoc(), gemm.getOperation());
  auto [left, right] = getLayer(gemm).getOperands(gemm.getRole());
  Value lhs = quantize(builder, gemm.getLhsMutable(), left, gemm.getLhsDirection());
  Value rhs = quantize(builder, gemm.getRhsMutable(), right, gemm.getRhsDirection());
  if (gemm.getRole() == GemmRole::Fprop) {
    forwardCopies[getUse(gemm.getLhsMutable(), left)] = lhs;
    forwardCopies[getUse(gemm.getRhsMutable(), right)] = rhs;
  }
  // An FP8 GEMM adds no FP32 bias.
  Value bias = gemm.getBias();
  if (bias && getElementType(bias.getType()).isF32())
    bias = ConvertOp::create(builder, withElementType(bias.getType(), builder.getBF16Type()), bias);
  Type type = gemm->getResult(0).getType();
  bool fast = getLayer(gemm).hasFastAccumulation(gemm.getRole());
  StringRef name = gemm.getLayerAttr();
  Operation *scaled;
  if (Value table = gemm.getGroups())
    scaled = ScaledGroupedGemmOp::create(builder, type, gemm.getRole(), lhs, rhs, bias, table, name,
                                         fast);
  else
    scaled = ScaledGemmOp::create(builder, type, gemm.getRole(), lhs, rhs, bias, name, fast);
  if (Attribute mark = gemm->getDiscardableAttr(kRepeatedAttr))
    scaled->setDiscardableAttr(kRepeatedAttr, mark);
  gemm->replaceAllUsesWith(scaled);
  gemm->erase();
}

void GemmQuantizer::keepUnquantized(GemmOpInterface gemm) {
  const Layer &layer = getLayer(gemm);
  // Keep-bf16 has overruled the op's own recipe, or that has been applied to the forward product.
  if (gemm.getRecipeAttr())
    gemm->setAttr("recipe", RecipeAttr::get(gemm.getContext(), RecipeKind::Bf16));
  if (layer.recipe.getBackward() != BackwardOperands::Dequantized)
    return;
  ImplicitLocOpBuilder builder(gemm->getLoc(), gemm.getOperation());
  auto decode = [&](OpOperand &operand, LayerTensor tensor) {
    Use use = getUse(operand, tensor);
    if (auto gather = operand.get().getDefiningOp<AllGatherOp>();
        gather && !forwardCopies.contains(use))
      std::get<0>(use) = gather.getInput();
    if (Value copy = forwardCopies.lookup(use))
      operand.set(
          DequantizeOp::create(builder, operand.get().getType(), copy, getTable(gemm, tensor)));
  };
  auto [left, right] = layer.getOperands(gemm.getRole());
  decode(gemm.getLhsMutable(), left);
  decode(gemm.getRhsMutable(), right);
}

void GemmQuantizer::run(ModuleOp module) {
  for (auto function : module.getOps<func::FuncOp>())
    placeRoundings(getGemms(function));
  for (EntryPoint next : getEntryPoints(module)) {
    entry = next;
    roundingSeed = nullptr;
    for (GemmOpInterface gemm : getGemms(entry)) {
      if (isQuantized(gemm))
        replace(gemm);
      else
        keepUnquantized(gemm);
    }
  }
}

static LogicalResult verifyApplicable(ModuleOp module, const Layers &layers) {
  bool needsSeed = llvm::any_of(llvm::make_second_range(layers), [](const Layer &layer) {
    return roundsStochastically(layer, LayerTensor::GradOutput);
  });
  for (auto entry : module.getOps<func::FuncOp>()) {
    if (needsSeed && hasEntryValue(entry, kRoundingSeed))
      return entry.emitError() << "stochastic rounding adds a tensor named \"" << kRoundingSeed
                               << "\", but the program has one; rename it";
    for (GemmOpInterface gemm : getGemms(entry))
      if (gemm.getAlpha() && layers.lookup(gemm.getLayerAttr()).isQuantized())
        return gemm->emitOpError() << "has an alpha, so it cannot be quantized; keep "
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
        /*fast_dgrad=*/false, /*fast_wgrad=*/false, BackwardOperands::Quantized,
        teExact.getValue());
  }

  LogicalResult apply(ModuleOp module) {
    RecipeAttr defaultRecipe = getDefaultRecipe();
    if (!defaultRecipe || failed(joinStep(module)))
      return failure();
    // A loss that has not been differentiated still hides its GEMM, and a ring its transfers.
    for (auto function : module.getOps<func::FuncOp>())
      decomposeIf(function.front(), llvm::IsaPred<LinearCrossEntropyOp, RingAttentionOp>);
    FailureOr<Layers> layers = collectLayers(module, defaultRecipe, *keepBf16);
    if (failed(layers) || failed(verifyApplicable(module, *layers)))
      return failure();
    FailureOr<DelayedState> state = DelayedState::create(module, *layers);
    if (failed(state))
      return failure();
    FailureOr<SmallVector<Fp8Result>> fp8Results = takeFp8Results(module, *layers, *state);
    if (failed(fp8Results))
      return failure();

    quantizeDispatches(module, *layers);
    if (failed(acceptRowCodes(module, *layers, *rowQuantized)))
      return failure();
    GatheredOperands gathered(module, *layers);
    GemmQuantizer(*layers, *state, gathered).run(module);
    castFp8Results(module, *fp8Results, *state);
    state->finish(module);
    llvm::for_each(module.getOps<func::FuncOp>(), eraseDeadOps);
    return success();
  }
};
} // namespace
