#include "lib/Import/BlockBuilder.h"

using namespace mlir;
using namespace mlir::te;

namespace {
class BlockBuilder {
public:
  BlockBuilder(EntryBuilder &builder, const DecoderBlock &block, StringRef prefix, Shape tokens,
               const BlockInputs &inputs)
      : builder(builder), block(block), prefix(prefix), tokens(std::move(tokens)),
        positions(inputs.positions), offsets(inputs.offsets), seed(inputs.seed),
        cache(inputs.cache) {}

  BlockResults build(Value x);

private:
  Location locate(const Twine &module) { return builder.locate(prefix + module); }
  FloatAttr getOptionalFloat(std::optional<double> value) {
    return value ? builder.getF32FloatAttr(float(*value)) : nullptr;
  }
  Type getActivationType(int64_t columns) {
    return getTensorType({tokens[0], tokens[1], Dim{columns}}, builder.getBF16Type());
  }

  Value addParameter(const Twine &name, ArrayRef<int64_t> shape) {
    return builder.addParameter(prefix + name, shape);
  }
  Value addJoinedParameter(const Projection &projection, StringRef suffix,
                           SmallVector<int64_t> shape, int64_t outputAxis);

  Value buildNorm(StringRef module, Value input, int64_t size) {
    return te::buildNorm(builder, block, prefix + module, input, size);
  }
  Value buildProjection(const Projection &projection, Value input);
  Value buildRope(Value input, const Rope &rope);
  Value buildAttention(Value input);
  Value buildMlp(Value input);
  Value buildGroupedProjection(StringRef layer, int64_t outputs, Value input, Value groupSizes);
  Value buildExperts(const Experts &experts, Value input);
  Value buildResidual(StringRef module, Value input, Value branch);

  EntryBuilder &builder;
  const DecoderBlock &block;
  StringRef prefix;
  Shape tokens;
  Value positions, offsets, seed;
  std::optional<Cache> cache;
  Routing routing;
  /// Stream 0 of the seed is attention's.
  int64_t nextDropoutStream = 1;
};
} // namespace

/// One parameter for each part, joined along `outputAxis`, whose size in `shape` is filled in.
Value BlockBuilder::addJoinedParameter(const Projection &projection, StringRef suffix,
                                       SmallVector<int64_t> shape, int64_t outputAxis) {
  SmallVector<Value> parts;
  int64_t outputs = 0;
  for (const Projection::Part &part : projection.parts) {
    shape[outputAxis] = part.outputs;
    parts.push_back(addParameter(part.module + suffix, shape));
    outputs += part.outputs;
  }
  if (parts.size() == 1)
    return parts.front();
  shape[outputAxis] = outputs;
  return ConcatOp::create(builder, locate(projection.layer + suffix),
                          RankedTensorType::get(shape, builder.getBF16Type()), parts, outputAxis);
}

Value te::buildNorm(EntryBuilder &builder, const DecoderBlock &block, const Twine &module,
                    Value input, int64_t size) {
  Value gamma = builder.addParameter(module + ".weight", size);
  Value beta =
      block.norm == NormKind::Layer ? builder.addParameter(module + ".bias", size) : Value();
  return NormOp::create(builder, builder.locate(module), input.getType(), block.norm, input, gamma,
                        beta, APFloat(float(block.epsilon)));
}

Value BlockBuilder::buildProjection(const Projection &projection, Value input) {
  int64_t inputAxis = block.inputsFirst ? 0 : 1, outputAxis = 1 - inputAxis;
  int64_t inputs = getColumns(input.getType());
  Value kernel = addJoinedParameter(projection, ".weight", {inputs, inputs}, outputAxis);
  int64_t outputs = getShape(kernel.getType())[outputAxis].bound;
  Value bias = projection.hasBias ? addJoinedParameter(projection, ".bias", {outputs}, 0) : Value();
  return DenseOp::create(builder, locate(projection.layer), getActivationType(outputs), input,
                         kernel, bias, ArrayRef<int64_t>{2}, ArrayRef<int64_t>{inputAxis},
                         builder.getStringAttr(prefix + projection.layer), /*recipe=*/nullptr);
}

Value BlockBuilder::buildRope(Value input, const Rope &rope) {
  bool listed = !rope.frequencies.empty();
  return RopeOp::create(builder, locate(block.attention + ".rotary_emb"), input.getType(), input,
                        positions, block.headDim, /*rotary_dim=*/nullptr,
                        listed ? nullptr : builder.getF64FloatAttr(rope.base),
                        listed ? builder.getDenseF32ArrayAttr(rope.frequencies) : nullptr);
}

Value BlockBuilder::buildAttention(Value input) {
  Location location = locate(block.attention);
  Value qkv = buildProjection(block.qkv, buildNorm(block.attentionNorm, input, block.width));
  int64_t offset = 0;
  auto takeHeads = [&](int64_t heads) -> Value {
    int64_t columns = heads * block.headDim;
    return SliceOp::create(builder, location, getActivationType(columns), qkv, /*axis=*/2,
                           std::exchange(offset, offset + columns));
  };
  Value query = takeHeads(block.heads);
  Value key = takeHeads(block.kvHeads);
  Value value = takeHeads(block.kvHeads);
  if (!block.queryNorm.empty()) {
    query = buildNorm(block.queryNorm, query, block.headDim);
    key = buildNorm(block.keyNorm, key, block.headDim);
  }
  if (block.rope) {
    query = buildRope(query, *block.rope);
    key = buildRope(key, *block.rope);
  }
  if (cache) {
    key = cache->append(builder, prefix + block.attention + ".key_cache", key);
    value = cache->append(builder, prefix + block.attention + ".value_cache", value);
  }

  // A window that holds the longest sequence hides nothing, and would only slow attention down.
  Dim seq = tokens[1];
  int64_t longest = cache ? cache->capacity : offsets ? getMaxElements(tokens) : seq.bound;
  int64_t windowLeft = block.window && *block.window < longest ? *block.window - 1 : -1;
  bool drops = block.attentionDropout > 0;
  auto config =
      AttentionConfigAttr::get(builder.getContext(), block.heads, block.kvHeads, /*causal=*/true,
                               /*bottom_right=*/cache.has_value(), windowLeft, /*window_right=*/-1,
                               getOptionalFloat(block.attentionScale),
                               drops ? getOptionalFloat(block.attentionDropout) : nullptr);
  Type statistics = getTensorType({tokens[0], Dim{block.heads}, seq}, builder.getF32Type());
  auto attention =
      AttentionOp::create(builder, location, query.getType(), statistics, query, key, value,
                          cache ? cache->counts : Value(), cache ? cache->ends : Value(),
                          drops ? seed : Value(), offsets, offsets, config,
                          /*captures=*/ValueRange(), /*quantized=*/false, /*bodiesCount=*/0);
  return buildProjection(block.attentionOutput, attention.getOutput());
}

Value BlockBuilder::buildMlp(Value input) {
  Value wide = buildProjection(block.up, buildNorm(block.mlpNorm, input, block.width));
  int64_t inner = getColumns(wide.getType()) / (isGated(block.activation) ? 2 : 1);
  Value active = ActivationOp::create(builder, locate(block.mlp + ".act"), getActivationType(inner),
                                      block.activation, wide, /*parameters=*/nullptr);
  return buildProjection(block.down, active);
}

/// One linear layer of all experts, whose weights are stacked as transformers holds them.
Value BlockBuilder::buildGroupedProjection(StringRef layer, int64_t outputs, Value input,
                                           Value groupSizes) {
  std::string name = (block.mlp + ".experts." + layer).str();
  Value kernel =
      addParameter(name, {getColumns(groupSizes.getType()), outputs, getColumns(input.getType())});
  return GroupedDenseOp::create(builder, locate(name),
                                withColumns(input, outputs, builder.getBF16Type()), input, kernel,
                                /*bias=*/Value(), groupSizes, /*group_offsets=*/Value(),
                                /*transposed=*/true, builder.getStringAttr(prefix + name),
                                /*recipe=*/nullptr);
}

Value BlockBuilder::buildExperts(const Experts &experts, Value input) {
  Location location = locate(block.mlp);
  Type bf16 = builder.getBF16Type(), i32 = builder.getI32Type();
  Value normed = buildNorm(block.mlpNorm, input, block.width);
  std::string router = (block.mlp + ".gate").str();
  Value routerLogits = buildProjection({router, {{router, experts.count}}}, normed);
  // A quantized router would send tokens to other experts.
  routerLogits.getDefiningOp<DenseOp>().setRecipeAttr(
      RecipeAttr::get(builder.getContext(), RecipeKind::Bf16));

  Type choices = withColumns(normed, experts.perToken, i32);
  auto route = RouteOp::create(builder, locate(router),
                               withColumns(normed, experts.perToken, builder.getF32Type()), choices,
                               Score::Softmax, routerLogits, experts.renormalize);
  routing = {routerLogits, route.getExperts()};
  auto sort = SortByExpertOp::create(
      builder, location, choices, RankedTensorType::get({experts.count}, i32), route.getExperts());
  Shape shape = getShape(choices);
  shape.push_back({block.width});
  Value permuted = PermuteOp::create(builder, location, getTensorType(shape, bf16), normed,
                                     sort.getRows(), /*weights=*/Value());

  Value wide =
      buildGroupedProjection("gate_up_proj", 2 * experts.inner, permuted, sort.getGroupSizes());
  Value active = ActivationOp::create(builder, locate(block.mlp + ".experts.act"),
                                      withColumns(wide, experts.inner, bf16), block.activation,
                                      wide, /*parameters=*/nullptr);
  Value narrow = buildGroupedProjection("down_proj", block.width, active, sort.getGroupSizes());
  return UnpermuteOp::create(builder, location, input.getType(), narrow, sort.getRows(),
                             route.getWeights());
}

Value BlockBuilder::buildResidual(StringRef module, Value input, Value branch) {
  if (block.residualDropout > 0)
    branch = DropoutOp::create(builder, locate(module + ".dropout"), branch.getType(), branch, seed,
                               APFloat(block.residualDropout), nextDropoutStream++);
  return AddOp::create(builder, locate(module + ".residual"), input.getType(), input, branch);
}

BlockResults BlockBuilder::build(Value x) {
  Value attended = buildResidual(block.attention, x, buildAttention(x));
  Value branch = block.experts ? buildExperts(*block.experts, attended) : buildMlp(attended);
  return {buildResidual(block.mlp, attended, branch), routing};
}

BlockResults te::buildBlock(EntryBuilder &builder, const DecoderBlock &block, StringRef prefix,
                            Value x, const BlockInputs &inputs) {
  return BlockBuilder(builder, block, prefix, getRowShape(x.getType()), inputs).build(x);
}

Shape te::getTokenShape(Builder &builder, const ImportOptions &options) {
  return {{options.batch, builder.getStringAttr("batch")},
          {options.seq, builder.getStringAttr("seq")}};
}

Value te::addOffsets(EntryBuilder &builder, int64_t documents) {
  Dim size{documents, builder.getStringAttr("documents")};
  return builder.addArgument("offsets", Role::Input, getTensorType(size, builder.getI32Type()));
}

Value te::addSeed(EntryBuilder &builder) {
  return builder.addArgument("seed", Role::Input, RankedTensorType::get({2}, builder.getI64Type()));
}

OwningOpRef<ModuleOp> te::buildDecoderBlock(const DecoderBlock &block, const ImportOptions &options,
                                            Location origin) {
  OwningOpRef<ModuleOp> module = ModuleOp::create(origin);
  EntryBuilder builder(*module, kForwardEntry);
  Shape tokens = getTokenShape(builder, options);
  Value x = builder.addArgument(
      "x", Role::Input,
      getTensorType({tokens[0], tokens[1], Dim{block.width}}, builder.getBF16Type()));
  BlockInputs inputs;
  if (options.cache) {
    inputs.cache = Cache::add(builder, tokens, *options.cache);
    inputs.positions = inputs.cache->positions;
  } else if (block.rope)
    inputs.positions =
        builder.addArgument("positions", Role::Input, getTensorType(tokens, builder.getI32Type()));
  if (options.documents)
    inputs.offsets = addOffsets(builder, *options.documents);
  if (block.hasDropout())
    inputs.seed = addSeed(builder);

  BlockResults results = buildBlock(builder, block, /*prefix=*/"", x, inputs);
  builder.addResult("y", Role::Output, results.y);
  if (results.routing.logits)
    builder.addResult("router_logits", Role::Output, results.routing.logits);
  builder.finish();
  return module;
}
