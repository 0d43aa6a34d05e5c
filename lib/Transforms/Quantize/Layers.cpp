#include "Layers.h"

using namespace mlir;
using namespace mlir::te;

template <typename Setting>
static Setting choose(LayerTensor tensor, Setting input, Setting weight, Setting gradient) {
  return std::array{input, weight, gradient}[size_t(tensor)];
}

static ScalingAttr getOwnScaling(RecipeAttr recipe, LayerTensor tensor) {
  return choose(tensor, recipe.getInput(), recipe.getWeight(), recipe.getGradient());
}

StringRef te::getSuffix(LayerTensor tensor) {
  constexpr StringLiteral kSuffixes[] = {".input", ".weight", ".grad_output"};
  return kSuffixes[size_t(tensor)];
}

std::pair<LayerTensor, LayerTensor> Layer::getOperands(GemmRole role) const {
  if (role == GemmRole::Fprop)
    return {LayerTensor::Input, LayerTensor::Weight};
  if (role == GemmRole::Dgrad)
    return {LayerTensor::GradOutput, LayerTensor::Weight};
  if (hasColumnwiseWeight)
    return {LayerTensor::Input, LayerTensor::GradOutput};
  return {LayerTensor::GradOutput, LayerTensor::Input};
}

FloatType Layer::getFormat(LayerTensor tensor) const {
  if (isNvfp4())
    return Float4E2M1FNType::get(recipe.getContext());
  if (tensor == LayerTensor::GradOutput && recipe.getFormatOrDefault() == Fp8Format::Hybrid)
    return Float8E5M2Type::get(recipe.getContext());
  return Float8E4M3FNType::get(recipe.getContext());
}

QuantizedType Layer::getCopyType(LayerTensor tensor, Type source, Direction direction) const {
  RankedTensorType codes = withElementType(source, getFormat(tensor));
  bool isStacked = groups != 0 && tensor == LayerTensor::Weight;
  auto withBlocks = [&](int64_t length, bool square, Type scaleType) {
    std::array<int64_t, 2> block = {square ? length : 1, length};
    if (direction == Direction::Columnwise)
      std::swap(block[0], block[1]);
    return QuantizedType::get(codes, direction, block, scaleType).withGroups(groups, isStacked);
  };
  MLIRContext *context = recipe.getContext();
  bool square = choose(tensor, recipe.getSquareInputs(), recipe.getSquareWeightsOrDefault(),
                       recipe.getSquareGradients());
  switch (recipe.getKind()) {
  case RecipeKind::Block:
    return withBlocks(128, square, Float32Type::get(context));
  case RecipeKind::Mxfp8:
    return withBlocks(32, square, Float8E8M0FNUType::get(context));
  case RecipeKind::Nvfp4:
    return withBlocks(16, square, Float8E4M3FNType::get(context));
  default:
    return QuantizedType::get(codes, direction).withGroups(groups, isStacked);
  }
}

APFloat Layer::getEpsilon(LayerTensor tensor) const {
  ScalingAttr own = getOwnScaling(recipe, tensor);
  FloatAttr epsilon = own && own.getEpsilon() ? own.getEpsilon() : recipe.getEpsilon();
  return APFloat(epsilon ? float(epsilon.getValueAsDouble()) : 0.0f);
}

bool Layer::getPowerOfTwo(LayerTensor tensor) const {
  ScalingAttr own = getOwnScaling(recipe, tensor);
  bool shared = recipe.getPowerOfTwoOrDefault();
  return own ? own.getPowerOfTwo().value_or(shared) : shared;
}

bool Layer::hasFastAccumulation(GemmRole role) const {
  if (role == GemmRole::Fprop)
    return recipe.getFastFprop() && recipe.getKind() != RecipeKind::Block && !isNvfp4();
  return role == GemmRole::Dgrad ? recipe.getFastDgrad() : recipe.getFastWgrad();
}

Value Layer::computeScale(ImplicitLocOpBuilder &builder, LayerTensor tensor, Value amax) const {
  return ComputeScaleOp::create(builder, amax.getType(), amax, getFormat(tensor),
                                getEpsilon(tensor), getPowerOfTwo(tensor));
}

Value Layer::getScalingAmax(ImplicitLocOpBuilder &builder, AmaxOp amax) const {
  if (isTeExact)
    return amax;
  return AmaxOp::create(builder, amax.getType(), amax.getInput(), amax.getGroups(),
                        /*hadamard=*/false, /*finite_only=*/true);
}

static LogicalResult verifyKnown(ModuleOp module, const Layers &layers, StringRef name) {
  if (layers.contains(StringAttr::get(module.getContext(), name)))
    return success();
  InFlightDiagnostic error = emitError(module.getLoc())
                             << "cannot keep \"" << name << "\" in BF16: the program has ";
  if (layers.empty())
    return error << "no unquantized dense layer";
  error << "no such layer, only ";
  llvm::interleaveComma(llvm::make_first_range(layers), error);
  return error;
}

FailureOr<Layers> te::collectLayers(ModuleOp module, RecipeAttr defaultRecipe,
                                    ArrayRef<std::string> keepBf16) {
  MLIRContext *context = module.getContext();
  auto bf16 = RecipeAttr::get(context, RecipeKind::Bf16);
  Layers layers;
  DenseMap<StringAttr, Direction> weightDirections;
  WalkResult walk = module.walk([&](Operation *op) -> WalkResult {
    GemmOpInterface gemm = asFloatGemm(op);
    if (!gemm)
      return WalkResult::advance();
    StringAttr name = gemm.getLayerAttr();
    RecipeAttr recipe = gemm.getRecipeAttr() ? gemm.getRecipeAttr() : defaultRecipe;
    if (llvm::is_contained(keepBf16, name.getValue()))
      recipe = bf16;
    int64_t groups = gemm.getGroups() ? cast<GroupsType>(gemm.getGroups().getType()).getCount() : 0;
    Layer &layer =
        layers.try_emplace(name, Layer{.recipe = recipe, .groups = groups}).first->second;
    layer.isTeExact = recipe.getTeExact() || defaultRecipe.getTeExact();
    if (layer.recipe != recipe)
      return gemm->emitError() << "layer " << name << " has the recipes " << layer.recipe << " and "
                               << recipe << "; give it one recipe, or use two names";
    if (layer.groups != groups)
      return gemm->emitError() << "layer " << name << " has " << layer.groups << " groups and "
                               << groups << "; use two names";
    if (gemm.getRole() != GemmRole::Fprop)
      return WalkResult::advance();
    Direction direction = gemm.getRhsDirection();
    if (weightDirections.try_emplace(name, direction).first->second != direction)
      return gemm->emitError() << "layer " << name
                               << " sums over both dimensions of its weight; use two names";
    layer.hasColumnwiseWeight = direction == Direction::Columnwise;
    return WalkResult::advance();
  });
  if (walk.wasInterrupted())
    return failure();
  for (const std::string &name : keepBf16)
    if (failed(verifyKnown(module, layers, name)))
      return failure();
  return layers;
}
