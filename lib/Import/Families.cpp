// What each model type's configuration means. Defaults are those of transformers.

#include "lib/Import/Block.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace mlir::te;

namespace {
struct ActivationName {
  StringRef name;
  std::optional<Activation> plain;
  Activation gated;
};

/// Where the relatives of Llama differ in what an absent key means.
struct Defaults {
  std::optional<int64_t> kvHeads, headDim;
  int64_t layers = 32;
  double epsilon = 1e-6, ropeBase = 10000;
};

struct Family {
  StringLiteral modelType;
  DecoderBlock (*read)(const Config &, const ImportOptions &);
};
} // namespace

constexpr ActivationName kActivations[] = {
    {"gelu", Activation::ErfGelu, Activation::ErfGeglu},
    {"gelu_accurate", Activation::Gelu, Activation::Geglu},
    {"gelu_fast", Activation::Gelu, Activation::Geglu},
    {"gelu_new", Activation::Gelu, Activation::Geglu},
    {"gelu_python", Activation::ErfGelu, Activation::ErfGeglu},
    {"gelu_python_tanh", Activation::Gelu, Activation::Geglu},
    {"gelu_pytorch_tanh", Activation::Gelu, Activation::Geglu},
    {"quick_gelu", Activation::Qgelu, Activation::Qgeglu},
    {"relu", Activation::Relu, Activation::Reglu},
    {"relu2", Activation::Srelu, Activation::Sreglu},
    {"sigmoid", std::nullopt, Activation::Glu},
    {"silu", Activation::Silu, Activation::Swiglu},
    {"swish", Activation::Silu, Activation::Swiglu}};

/// Those above, and each pair NAME and NAME_glu of the dialect.
static SmallVector<ActivationName> getActivationNames() {
  auto names = llvm::to_vector(ArrayRef(kActivations));
  for (unsigned index : llvm::seq_inclusive(0U, getMaxEnumValForActivation())) {
    StringRef name = stringifyActivation(Activation(index));
    if (std::optional<Activation> gated = symbolizeActivation(name.str() + "_glu"))
      names.push_back({name, Activation(index), *gated});
  }
  return names;
}

static Activation readActivation(const Config &config, StringRef key, StringRef fallback,
                                 bool gated) {
  StringRef name = config.getString(key, fallback);
  SmallVector<StringRef> known;
  for (const ActivationName &entry : getActivationNames()) {
    std::optional<Activation> kind = gated ? entry.gated : entry.plain;
    if (kind && entry.name == name)
      return *kind;
    if (kind)
      known.push_back(entry.name);
  }
  config.reject(key, "the supported activations are " + llvm::join(known, ", "));
  return Activation::Relu;
}

float te::readDropout(const Config &config, StringRef key, double fallback,
                      const ImportOptions &options) {
  return float(options.dropout ? *options.dropout : config.getRate(key, fallback));
}

static void requireFlag(const Config &config, StringRef key, bool supported) {
  if (config.getFlag(key, supported) != supported)
    config.reject(key, Twine("only ") + (supported ? "true" : "false") + " is supported");
}

static int64_t readLayerCount(const Config &config, StringRef key, int64_t fallback,
                              const ImportOptions &options) {
  int64_t count = config.getSize(key, fallback);
  if (options.layer && *options.layer >= count)
    config.reject(key, "--layer is " + Twine(*options.layer) + "; blocks count from 0");
  return count;
}

static int64_t requireLayer(const Config &config, StringRef key, const ImportOptions &options) {
  if (!options.layer)
    config.fail(key, "makes this model's blocks differ; choose one with --layer");
  return options.layer.value_or(0);
}

static int64_t divideAmongHeads(const Config &config, StringRef headsKey, int64_t heads,
                                int64_t width) {
  if (width % heads == 0)
    return width / heads;
  config.reject(headsKey, "must divide the model's width, " + Twine(width));
  return 1;
}

//===----------------------------------------------------------------------===//
// Llama and its relatives
//===----------------------------------------------------------------------===//

static DecoderBlock readLlamaLike(const Config &config, const ImportOptions &options,
                                  const Defaults &defaults = {}) {
  DecoderBlock block;
  block.width = config.getSize("hidden_size");
  int64_t inner = config.getSize("intermediate_size");
  block.heads = config.getSize("num_attention_heads");
  block.kvHeads =
      config.isNull("num_key_value_heads")
          ? block.heads
          : config.getSize("num_key_value_heads", defaults.kvHeads.value_or(block.heads));
  if (block.heads % block.kvHeads != 0)
    config.reject("num_key_value_heads",
                  "must divide 'num_attention_heads', " + Twine(block.heads));
  block.headDim = config.has("head_dim") || defaults.headDim
                      ? config.getSize("head_dim", defaults.headDim)
                      : divideAmongHeads(config, "num_attention_heads", block.heads, block.width);
  if (block.headDim % 2 != 0)
    config.fail("head_dim", "comes to " + Twine(block.headDim) + ", but RoPE needs an even size");
  if (block.heads * block.headDim > kMaxConfigSize)
    config.reject("head_dim", "all heads together may have " + Twine(kMaxConfigSize) + " channels");
  block.blocksInModel = readLayerCount(config, "num_hidden_layers", defaults.layers, options);

  block.epsilon = config.getPositive("rms_norm_eps", defaults.epsilon);
  const Rope &rope = block.rope.emplace(readRope(config, block.headDim, defaults.ropeBase));
  if (rope.amplitude != 1)
    block.attentionScale = rope.amplitude * rope.amplitude / std::sqrt(double(block.headDim));
  requireFlag(config, "rope_interleaved", false);
  block.attentionDropout = readDropout(config, "attention_dropout", 0, options);
  block.activation = readActivation(config, "hidden_act", "silu", /*gated=*/true);

  int64_t kvWidth = block.kvHeads * block.headDim;
  block.attentionNorm = "input_layernorm";
  block.attention = "self_attn";
  block.qkv = {"self_attn.qkv_proj",
               {{"self_attn.q_proj", block.heads * block.headDim},
                {"self_attn.k_proj", kvWidth},
                {"self_attn.v_proj", kvWidth}}};
  block.attentionOutput = {"self_attn.o_proj", {{"self_attn.o_proj", block.width}}};
  block.mlpNorm = "post_attention_layernorm";
  block.mlp = "mlp";
  block.up = {"mlp.gate_up_proj", {{"mlp.gate_proj", inner}, {"mlp.up_proj", inner}}};
  block.down = {"mlp.down_proj", {{"mlp.down_proj", block.width}}};
  return block;
}

/// Whether `layer_types` gives the chosen block a sliding window.
static bool readLayerType(const Config &config, const ImportOptions &options) {
  constexpr StringLiteral kKey = "layer_types", kSliding = "sliding_attention";
  SmallVector<StringRef> types = config.getStrings(kKey);
  int64_t count = readLayerCount(config, "num_hidden_layers", 32, options);
  if (int64_t(types.size()) != count) {
    config.fail(kKey,
                "lists " + Twine(types.size()) + " blocks, but the model has " + Twine(count));
    return false;
  }
  int64_t layer = llvm::all_equal(types) ? 0 : requireLayer(config, kKey, options);
  StringRef type = types[std::min(layer, count - 1)];
  if (type != kSliding && type != "full_attention")
    config.fail(kKey, "has \"" + type + "\"; full_attention and sliding_attention are supported");
  return type == kSliding;
}

/// The window of the chosen block. Without `layer_types`, blocks from `firstSliding` on have one.
static std::optional<int64_t> readWindow(const Config &config, const ImportOptions &options,
                                         bool enabled, int64_t firstSliding) {
  std::optional<int64_t> window;
  if (enabled && !config.isNull("sliding_window"))
    window = config.getInteger("sliding_window", 1, limits::kExtent, 4096);
  bool slides = false;
  if (config.has("layer_types")) {
    slides = readLayerType(config, options);
    if (slides && !window)
      config.fail("layer_types", "asks for sliding attention, but the model has no window");
  } else if (window && firstSliding < readLayerCount(config, "num_hidden_layers", 32, options)) {
    slides =
        firstSliding == 0 || requireLayer(config, "max_window_layers", options) >= firstSliding;
  }
  return slides ? window : std::nullopt;
}

static std::optional<int64_t> readQwenWindow(const Config &config, const ImportOptions &options) {
  return readWindow(config, options, config.getFlag("use_sliding_window", false),
                    config.getInteger("max_window_layers", 0, kMaxConfigSize, 28));
}

static DecoderBlock readLlama(const Config &config, const ImportOptions &options) {
  DecoderBlock block = readLlamaLike(config, options);
  block.qkv.hasBias = block.attentionOutput.hasBias = config.getFlag("attention_bias", false);
  block.up.hasBias = block.down.hasBias = config.getFlag("mlp_bias", false);
  return block;
}

static DecoderBlock readMistral(const Config &config, const ImportOptions &options) {
  DecoderBlock block = readLlamaLike(config, options, {.kvHeads = 8});
  block.window = readWindow(config, options, /*enabled=*/true, /*firstSliding=*/0);
  return block;
}

static DecoderBlock readQwen2(const Config &config, const ImportOptions &options) {
  DecoderBlock block = readLlamaLike(config, options, {.kvHeads = 32});
  block.qkv.hasBias = true;
  block.window = readQwenWindow(config, options);
  return block;
}

static DecoderBlock readQwen3Like(const Config &config, const ImportOptions &options,
                                  const Defaults &defaults) {
  DecoderBlock block = readLlamaLike(config, options, defaults);
  block.qkv.hasBias = block.attentionOutput.hasBias = config.getFlag("attention_bias", false);
  block.queryNorm = "self_attn.q_norm";
  block.keyNorm = "self_attn.k_norm";
  return block;
}

static DecoderBlock readQwen3(const Config &config, const ImportOptions &options) {
  DecoderBlock block = readQwen3Like(config, options, {.kvHeads = 32, .headDim = 128});
  block.window = readQwenWindow(config, options);
  return block;
}

//===----------------------------------------------------------------------===//
// Mixtures of experts
//===----------------------------------------------------------------------===//

static Experts readExperts(const Config &config, int64_t defaultCount, int64_t defaultPerToken) {
  StringRef key = config.has("num_experts") ? "num_experts" : "num_local_experts";
  Experts experts{.count = config.getInteger(key, 1, limits::kGroups, defaultCount),
                  .perToken = config.getSize("num_experts_per_tok", defaultPerToken)};
  if (experts.perToken > experts.count)
    config.fail("num_experts_per_tok", "comes to " + Twine(experts.perToken) +
                                           ", but there are only " + Twine(experts.count) +
                                           " experts");
  return experts;
}

static DecoderBlock readMixtral(const Config &config, const ImportOptions &options) {
  DecoderBlock block =
      readLlamaLike(config, options, {.kvHeads = 8, .epsilon = 1e-5, .ropeBase = 1e6});
  if (config.has("sliding_window"))
    block.window = config.getInteger("sliding_window", 1, limits::kExtent);
  if (config.getRate("router_jitter_noise", 0) != 0)
    config.reject("router_jitter_noise", "only 0 is supported");
  block.mlp = "block_sparse_moe";
  Experts &experts = block.experts.emplace(readExperts(config, 8, 2));
  experts.inner = config.getSize("intermediate_size");
  experts.renormalize = true;
  return block;
}

/// Whether the chosen block has experts, and not a plain MLP.
static bool isSparse(const Config &config, const ImportOptions &options) {
  int64_t step = config.getSize("decoder_sparse_step", 1);
  SmallVector<int64_t> plain = config.getIntegers("mlp_only_layers");
  if (step == 1 && plain.empty())
    return true;
  int64_t layer =
      requireLayer(config, step == 1 ? "mlp_only_layers" : "decoder_sparse_step", options);
  return layer % step == step - 1 && !llvm::is_contained(plain, layer);
}

static DecoderBlock readQwen3Moe(const Config &config, const ImportOptions &options) {
  DecoderBlock block = readQwen3Like(config, options, {.kvHeads = 4, .layers = 24});
  if (config.getFlag("use_sliding_window", false) && !config.isNull("sliding_window"))
    block.window = config.getInteger("sliding_window", 1, limits::kExtent, 4096);
  if (!isSparse(config, options))
    return block;
  Experts &experts = block.experts.emplace(readExperts(config, 128, 8));
  experts.inner = config.getSize("moe_intermediate_size");
  experts.renormalize = config.getFlag("norm_topk_prob", false);
  return block;
}

//===----------------------------------------------------------------------===//
// GPT-2
//===----------------------------------------------------------------------===//

static DecoderBlock readGpt2(const Config &config, const ImportOptions &options) {
  auto spelling = [&](StringRef common, StringRef own) {
    return config.has(common) ? common : own;
  };
  DecoderBlock block;
  block.width = config.getSize(spelling("hidden_size", "n_embd"));
  StringRef headsKey = spelling("num_attention_heads", "n_head");
  block.heads = block.kvHeads = config.getSize(headsKey);
  block.headDim = divideAmongHeads(config, headsKey, block.heads, block.width);
  int64_t inner = config.getSize("n_inner", 4 * block.width);
  block.blocksInModel =
      readLayerCount(config, spelling("num_hidden_layers", "n_layer"), 12, options);
  requireFlag(config, "add_cross_attention", false);

  block.inputsFirst = true;
  block.norm = NormKind::Layer;
  block.epsilon = config.getPositive("layer_norm_epsilon", 1e-5);
  block.attentionDropout = readDropout(config, "attn_pdrop", 0.1, options);
  block.residualDropout = readDropout(config, "resid_pdrop", 0.1, options);
  block.activation = readActivation(config, "activation_function", "gelu_new", /*gated=*/false);
  if (!config.getFlag("scale_attn_weights", true))
    block.attentionScale = 1;
  if (StringRef key = "scale_attn_by_inverse_layer_idx"; config.getFlag(key, false))
    block.attentionScale = block.attentionScale.value_or(1 / std::sqrt(double(block.headDim))) /
                           (double(requireLayer(config, key, options)) + 1);

  auto conv1d = [](StringRef module, int64_t outputs) {
    return Projection{module, {{module, outputs}}, /*hasBias=*/true};
  };
  block.attentionNorm = "ln_1";
  block.attention = "attn";
  block.qkv = conv1d("attn.c_attn", 3 * block.width);
  block.attentionOutput = conv1d("attn.c_proj", block.width);
  block.mlpNorm = "ln_2";
  block.mlp = "mlp";
  block.up = conv1d("mlp.c_fc", inner);
  block.down = conv1d("mlp.c_proj", block.width);
  return block;
}

constexpr Family kFamilies[] = {{"gpt2", readGpt2},         {"llama", readLlama},
                                {"mistral", readMistral},   {"mixtral", readMixtral},
                                {"qwen2", readQwen2},       {"qwen3", readQwen3},
                                {"qwen3_moe", readQwen3Moe}};

DecoderBlock te::readDecoderBlock(const Config &config, const ImportOptions &options) {
  StringRef modelType = config.getString("model_type");
  const Family *family =
      llvm::find_if(kFamilies, [&](const Family &entry) { return entry.modelType == modelType; });
  if (family == std::end(kFamilies)) {
    auto names = llvm::map_range(kFamilies, [](const Family &entry) { return entry.modelType; });
    config.reject("model_type", "the supported types are " + llvm::join(names, ", "));
    return {};
  }
  if (config.getObject("quantization_config"))
    config.fail("quantization_config", "is not supported; use the unquantized checkpoint");
  if (config.has("per_layer_config"))
    config.fail("per_layer_config", "is not supported");
  requireFlag(config, "is_causal", true);
  return family->read(config, options);
}
