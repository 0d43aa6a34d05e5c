// Writes a DecoderModel as IR.

#include "lib/Import/Documents.h"
#include "lib/Import/Losses.h"
#include "lib/Import/Model.h"
#include "te/Import/ModelNames.h"

using namespace mlir;
using namespace mlir::te;

namespace {
class ModelBuilder {
public:
  ModelBuilder(ModuleOp module, const DecoderModel &model, const ImportOptions &options)
      : model(model), options(options), width(model.blocks.front().width),
        builder(module, kForwardEntry) {}

  void build();

private:
  Value lookUp(Value table, Value indices);
  Value detachPadding(Value embedded);
  Value buildEmbedding();
  Value buildBlocks(Value x);
  Value buildHead(Value x);
  Value buildLoss(Value logits, Value labels);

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

Value ModelBuilder::buildHead(Value x) {
  Value normed = buildNorm(builder, model.blocks.front(), model.finalNorm, x, width);
  Value weight = model.isTied ? embedding
                              : builder.addParameter(model::kHeadWeight, {model.vocabulary, width});
  RecipeAttr recipe =
      options.quantizeHead ? nullptr : RecipeAttr::get(builder.getContext(), RecipeKind::Bf16);
  return DenseOp::create(builder, builder.locate(model::kHeadLayer),
                         withColumns(x, model.vocabulary, builder.getBF16Type()), normed, weight,
                         /*bias=*/Value(), ArrayRef<int64_t>{2}, ArrayRef<int64_t>{1},
                         builder.getStringAttr(model::kHeadLayer), recipe);
}

Value ModelBuilder::buildLoss(Value logits, Value labels) {
  Value loss = buildCrossEntropy(builder, logits, labels, places.presence);
  if (model.balancing == 0)
    return loss;
  Value balancing = buildBalancingLoss(builder, routings, places.presence);
  auto add = [&](Scalar own, Scalar other) { return own + other * model.balancing; };
  return builder.labelled("balancing",
                          [&] { return map(builder, loss.getType(), add, loss, balancing)[0]; });
}

void ModelBuilder::build() {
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
  Value logits = buildHead(buildBlocks(embedded));
  if (options.inference)
    builder.addResult(model::kLogits, Role::Output, logits);
  else
    builder.addResult(model::kLoss, Role::Output, buildLoss(logits, labels));
  builder.finish();
}

OwningOpRef<ModuleOp> te::buildDecoderModel(const DecoderModel &model, const ImportOptions &options,
                                            Location origin) {
  OwningOpRef<ModuleOp> module = ModuleOp::create(origin);
  ModelBuilder(*module, model, options).build();
  return module;
}
