// Writes a DecoderModel as IR.

#include "dialects/te/EntryPoints.h"
#include "lib/Import/Documents.h"
#include "lib/Import/Losses.h"
#include "lib/Import/Model.h"
#include "te/Import/ModelNames.h"

using namespace mlir;
using namespace mlir::te;

namespace {
class ModelBuilder {
public:
  ModelBuilder(ModuleOp module, const DecoderModel &model, const ImportOptions &options,
               StringRef entry)
      : model(model), options(options), width(model.blocks.front().width), builder(module, entry) {}

  func::FuncOp build();

private:
  Value lookUp(Value table, Value indices);
  Value detachPadding(Value embedded);
  Value buildEmbedding();
  Value buildBlocks(Value x);
  Value getHeadWeight();
  RecipeAttr getHeadRecipe();
  Value buildLogits(Value normed);
  Value buildLoss(Value normed, Value labels);

  const DecoderModel &model;
  const ImportOptions &options;
  int64_t width;
  EntryBuilder builder;
  Value tokens, offsets, seed, embedding;
  TokenPlaces places;
  std::optional<Cache> cache;
  SmallVector<Routing> routings;
};
} // namespace

Value ModelBuilder::lookUp(Value table, Value indices) {
  Shape shape = getShape(indices.getType());
  shape.push_back({width});
  return GatherRowsOp::create(builder, getTensorType(shape, builder.getBF16Type()), table, indices);
}

Value ModelBuilder::detachPadding(Value embedded) {
  if (!model.paddingToken || options.inference)
    return embedded;
  Value detached = StopGradientOp::create(builder, embedded.getType(), embedded);
  auto choose = [&, padding = int32_t(*model.paddingToken)](Scalar token, Scalar ofPadding,
                                                            Scalar ofOthers) {
    return select(isEqual(token, getIntegerBeside(token, padding)), ofPadding, ofOthers);
  };
  return map(builder, embedded.getType(), choose, asPerRow(builder, tokens), detached, embedded)[0];
}

Value ModelBuilder::buildEmbedding() {
  embedding = builder.addParameter(model.embedding, {model.vocabulary, width});
  Value x = detachPadding(lookUp(embedding, tokens));
  if (!model.positionEmbedding.empty()) {
    Value table = builder.addParameter(model.positionEmbedding, {model.learnedPositions, width});
    x = AddOp::create(builder, x.getType(), x, lookUp(table, places.positions));
  }
  if (model.embeddingDropout > 0)
    x = DropoutOp::create(builder, x.getType(), x, seed, APFloat(model.embeddingDropout));
  return x;
}

Value ModelBuilder::buildBlocks(Value x) {
  BlockInputs inputs{places.positions, offsets, seed, cache};
  for (auto [index, block] : llvm::enumerate(model.blocks)) {
    std::string name = (model.blockList + "." + Twine(index)).str();
    // Attention has no streams, so blocks with one seed would drop the same scores.
    if (block.hasDropout())
      inputs.seed = SplitSeedOp::create(builder, builder.locate(name), seed.getType(), inputs.seed);
    BlockResults results = buildBlock(builder, block, name + ".", x, inputs);
    x = results.y;
    if (results.routing.logits)
      routings.push_back(results.routing);
  }
  return x;
}

Value ModelBuilder::getHeadWeight() {
  return model.isTied ? embedding
                      : builder.addParameter(model::kHeadWeight, {model.vocabulary, width});
}

RecipeAttr ModelBuilder::getHeadRecipe() {
  return options.quantizeHead ? nullptr : RecipeAttr::get(builder.getContext(), RecipeKind::Bf16);
}

Value ModelBuilder::buildLogits(Value normed) {
  Type type = withColumns(normed, model.vocabulary, builder.getBF16Type());
  Value logits =
      DenseOp::create(builder, builder.locate(model::kHeadLayer), type, normed, getHeadWeight(),
                      /*bias=*/Value(), ArrayRef<int64_t>{2}, ArrayRef<int64_t>{1},
                      builder.getStringAttr(model::kHeadLayer), getHeadRecipe());
  auto cap = float(options.loss.softcap);
  if (cap == 0)
    return logits;
  auto squash = [&](Scalar logit) { return apply(ScalarKind::Tanh, {logit * (1 / cap)}) * cap; };
  return builder.labelled("softcap", [&] { return map(builder, type, squash, logits)[0]; });
}

Value ModelBuilder::buildLoss(Value normed, Value labels) {
  if (places.presence)
    labels = ignorePadding(builder, labels, places.presence);
  const LossSettings &settings = options.loss;
  auto op = LinearCrossEntropyOp::create(
      builder, builder.locate(model::kHeadLayer), RankedTensorType::get({}, builder.getF32Type()),
      normed, getHeadWeight(), labels, model::kHeadLayer, getHeadRecipe(), /*ranks=*/nullptr,
      APFloat(float(settings.labelSmoothing)), APFloat(float(settings.softcap)),
      APFloat(float(settings.zLoss)), model::kIgnoredLabel);
  if (settings.chunkTokens)
    op.setChunkRows(*settings.chunkTokens);
  Value loss = op;
  if (model.balancing == 0)
    return loss;
  Value balancing = buildBalancingLoss(builder, routings, places.presence);
  auto add = [&](Scalar own, Scalar other) { return own + other * model.balancing; };
  return builder.labelled("balancing",
                          [&] { return map(builder, loss.getType(), add, loss, balancing)[0]; });
}

func::FuncOp ModelBuilder::build() {
  Type integers = getTensorType(getTokenShape(builder, options), builder.getI32Type());
  tokens = builder.addArgument(model::kTokens, Role::Input, integers);
  Value labels =
      options.inference ? Value() : builder.addArgument(model::kLabels, Role::Input, integers);
  if (options.documents)
    offsets = addOffsets(builder, *options.documents);
  if (model.embeddingDropout > 0 ||
      llvm::any_of(model.blocks, std::mem_fn(&DecoderBlock::hasDropout)))
    seed = addSeed(builder);

  if (options.cache)
    cache = Cache::add(builder, getTokenShape(builder, options), *options.cache);
  places = cache ? TokenPlaces{cache->positions} : placeTokens(builder, tokens, offsets);
  Value embedded = builder.labelled("embedding", [&] { return buildEmbedding(); });
  Value x = buildBlocks(embedded);
  Value normed = buildNorm(builder, model.blocks.front(), model.finalNorm, x, width);
  if (options.inference)
    builder.addResult(model::kLogits, Role::Output, buildLogits(normed));
  else
    builder.addResult(model::kLoss, Role::Output, buildLoss(normed, labels));
  return builder.finish();
}

OwningOpRef<ModuleOp> te::buildDecoderModel(const DecoderModel &model, const ImportOptions &options,
                                            Location origin) {
  OwningOpRef<ModuleOp> module = ModuleOp::create(origin);
  ModelBuilder(*module, model, options, kForwardEntry).build();
  return module;
}

void te::addEvaluation(ModuleOp module, const DecoderModel &model, const ImportOptions &options) {
  func::FuncOp entry = ModelBuilder(module, model, options, model::kEvaluateEntry).build();
  entry->setAttr(kEntryAttr, UnitAttr::get(module.getContext()));
}
