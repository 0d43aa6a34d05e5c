#include "te/Driver/Options.h"

#include "te/Support/Limits.h"
#include "te/Target/Target.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"

using namespace mlir;
using namespace mlir::te;
using llvm::Error;

namespace {

Error expected(const Twine &what, StringRef text) {
  return llvm::createStringError("takes " + what + ", not '" + text + "'");
}

constexpr int64_t kUnbounded = std::numeric_limits<int64_t>::max();
/// NCCL has no more channels than this, and runs a CTA for each.
constexpr int64_t kMostNcclSms = 64;

template <auto Field, int64_t Minimum, int64_t Maximum = kUnbounded>
Error parseInteger(CompileOptions &options, StringRef text) {
  int64_t value = 0;
  if (text.getAsInteger(10, value) || value < Minimum || value > Maximum)
    return expected("a whole number from " + Twine(Minimum) +
                        (Maximum == kUnbounded ? " up" : " to " + std::to_string(Maximum)),
                    text);
  options.*Field = value;
  return Error::success();
}

template <auto Field>
Error parseNumber(CompileOptions &options, StringRef text) {
  double value = 0;
  if (text.getAsDouble(value) || !std::isfinite(value) || value < 0)
    return expected("a number from 0 up", text);
  options.*Field = value;
  return Error::success();
}

template <auto Field>
Error parseSwitch(CompileOptions &options, StringRef text) {
  if (!text.empty() && text != "true" && text != "false")
    return expected("true or false", text);
  options.*Field = text != "false";
  return Error::success();
}

template <auto Field>
Error parseText(CompileOptions &options, StringRef text) {
  if (text.empty())
    return llvm::createStringError("needs a value");
  options.*Field = text.str();
  return Error::success();
}

/// The cases of `Enum` are numbered from 0 to `last`.
template <class Enum>
Error parseKeyword(std::optional<Enum> &field, StringRef text, unsigned last) {
  field = symbolizeEnum<Enum>(text);
  if (field)
    return Error::success();
  SmallVector<StringRef> keywords;
  for (unsigned index = 0; index < last; ++index)
    keywords.push_back(stringifyEnum(Enum(index)));
  return expected(llvm::join(keywords, ", ") + " or " + stringifyEnum(Enum(last)), text);
}

Error parseBandwidth(CompileOptions &options, StringRef text) {
  double value = 0;
  if (text.getAsDouble(value) || !std::isnormal(value) || value < 0)
    return expected("a positive number", text);
  options.linkBandwidth = value;
  return Error::success();
}

Error parseRecipe(CompileOptions &options, StringRef text) {
  return parseKeyword(options.recipe, text, getMaxEnumValForRecipeKind());
}

Error parseFormat(CompileOptions &options, StringRef text) {
  return parseKeyword(options.fp8Format, text, getMaxEnumValForFp8Format());
}

Error parseAlgorithm(CompileOptions &options, StringRef text) {
  return parseKeyword(options.amaxAlgorithm, text, getMaxEnumValForAmaxAlgorithm());
}

template <auto Field>
Error parseNames(CompileOptions &options, StringRef text) {
  for (StringRef name : llvm::split(text, ',')) {
    if (name.empty())
      return expected("names with commas between them", text);
    (options.*Field).push_back(name.str());
  }
  return Error::success();
}

Error parseSave(CompileOptions &options, StringRef text) {
  if (text != "all" && text != "minimal")
    return expected("all or minimal", text);
  options.saveMinimal = text == "minimal";
  return Error::success();
}

Error parseOptimizer(CompileOptions &options, StringRef text) {
  options.optimizer = true;
  return text == "adamw" ? Error::success() : expected("adamw", text);
}

Error parseOptimizerState(CompileOptions &options, StringRef text) {
  options.narrowState = text == "bf16";
  return text == "bf16" || text == "fp32" ? Error::success() : expected("fp32 or bf16", text);
}

Error parseOverlap(CompileOptions &options, StringRef text) {
  options.overlap = llvm::StringSwitch<std::optional<Overlap>>(text)
                        .Case("auto", Overlap::Auto)
                        .Case("always", Overlap::Always)
                        .Case("never", Overlap::Never)
                        .Default(std::nullopt);
  return options.overlap ? Error::success() : expected("auto, always or never", text);
}

Error parseCpCommType(CompileOptions &options, StringRef text) {
  options.cpCommType = text.str();
  bool isKnown = text == "a2a" || text == "p2p" || text == "all_gather";
  return isKnown ? Error::success() : expected("a2a, p2p or all_gather", text);
}

template <auto Field>
Error parseTarget(CompileOptions &options, StringRef text) {
  options.*Field = text.str();
  if (Error error = findTarget(text).takeError())
    return llvm::createStringError("names an " + llvm::toString(std::move(error)));
  return Error::success();
}

using enum OptionGroup;
using Options = CompileOptions;

constexpr OptionInfo kOptions[] = {
    {"batch", "N", "The largest batch that a config's block runs (default 1)", Config,
     parseInteger<&Options::batch, 1, limits::kExtent>},
    {"seq", "N", "The longest sequence that a config's block runs (default 1024)", Config,
     parseInteger<&Options::seq, 1, limits::kExtent>},
    {"documents", "N", "A config's block takes the offsets of up to N packed documents", Config,
     parseInteger<&Options::documents, 1, limits::kExtent>},
    {"cache", "N", "With --inference, a config keeps the keys and values of up to N tokens", Config,
     parseInteger<&Options::cache, 1, limits::kExtent>},
    {"dropout", "P", "Replaces a config's dropout rates", Config, parseNumber<&Options::dropout>},
    {"layer", "N", "Which of the model's blocks to take", Config, parseInteger<&Options::layer, 0>},
    {"whole-model", "", "A config's whole model, from tokens to the loss, and not one block",
     Config, parseSwitch<&Options::wholeModel>},
    {"quantize-head", "", "A whole model's output layer takes the recipe too", Config,
     parseSwitch<&Options::quantizeHead>},
    {"label-smoothing", "X", "The share of a whole model's labels that all tokens have (default 0)",
     Config, parseNumber<&Options::labelSmoothing>},
    {"logit-softcap", "X", "A whole model's logits become X * tanh(logit / X), unless X is 0",
     Config, parseNumber<&Options::logitSoftcap>},
    {"z-loss", "X", "The factor on the squared log-sum-exp of a whole model's logits (default 0)",
     Config, parseNumber<&Options::zLoss>},
    {"loss-chunk", "N", "The most tokens whose logits exist at a time (default 4096)", Config,
     parseInteger<&Options::lossChunk, 1, limits::kExtent>},
    {"evaluation", "", "A whole model gets the entry point evaluate, which has no dropout", Config,
     parseSwitch<&Options::evaluation>},
    {"balancing-loss", "X", "Replaces a whole model's factor on the experts' balancing loss",
     Config, parseNumber<&Options::balancingLoss>},
    {"optimizer", "adamw", "A whole model gets the entry point optimizer_step", Config,
     parseOptimizer},
    {"adam-beta1", "X", "AdamW: the decay of the gradient's mean (default 0.9)", Config,
     parseNumber<&Options::adamBeta1>},
    {"adam-beta2", "X", "AdamW: the decay of the mean of its square (default 0.999)", Config,
     parseNumber<&Options::adamBeta2>},
    {"adam-epsilon", "X", "AdamW: what is added to the denominator (default 1e-8)", Config,
     parseNumber<&Options::adamEpsilon>},
    {"weight-decay", "X", "AdamW: the decay of matrices (default 0.01)", Config,
     parseNumber<&Options::weightDecay>},
    {"max-grad-norm", "X", "AdamW: clip gradients to this global norm, or 0 for none (default 1)",
     Config, parseNumber<&Options::maxGradNorm>},
    {"optimizer-state", "fp32|bf16",
     "AdamW: bf16 has no master copies, and rounds stochastically (default fp32)", Config,
     parseOptimizerState},
    {"accumulate", "",
     "AdamW: backward sums gradients over microbatches, and a step takes their mean", Config,
     parseSwitch<&Options::accumulate>},
    {"fuse-grad-norm", "", "AdamW: backward takes the global norm as it computes the gradients",
     Config, parseSwitch<&Options::fuseGradNorm>},

    {"recipe", "bf16|delayed|current|block|mxfp8|nvfp4",
     "How GEMM operands are quantized (default bf16)", Training, parseRecipe},
    {"fp8-format", "hybrid|e4m3", "hybrid has E5M2 gradients (the default for delayed and current)",
     Training, parseFormat},
    {"margin", "N", "Delayed scaling: powers of two left above the amax (default 0)", Training,
     parseInteger<&Options::margin, 0>},
    {"amax-history", "N", "Delayed scaling: amaxes remembered (default 1024)", Training,
     parseInteger<&Options::amaxHistory, 1, limits::kHistory>},
    {"amax-algorithm", "max|most_recent", "Delayed scaling: the amax to scale for (default max)",
     Training, parseAlgorithm},
    {"amax-epsilon", "X", "current, block: the smallest amax to scale for (default 0)", Training,
     parseNumber<&Options::amaxEpsilon>},
    {"power-of-two-scales", "",
     "current, block: round scales down to powers of two (the default for block)", Training,
     parseSwitch<&Options::powerOfTwoScales>},
    {"square-weights", "",
     "block, mxfp8, nvfp4: weights have square blocks (default true, but for mxfp8)", Training,
     parseSwitch<&Options::squareWeights>},
    {"hadamard", "", "nvfp4: transform the operands of weight gradients (default true)", Training,
     parseSwitch<&Options::hadamard>},
    {"stochastic-rounding", "", "nvfp4: round gradients stochastically (default true)", Training,
     parseSwitch<&Options::stochasticRounding>},
    {"te-exact", "", "Transformer Engine's bytes, even from a cold scale or an infinity", Training,
     parseSwitch<&Options::teExact>},
    {"quantize-attention", "", "Take attention's forward products in 8 bits", Training,
     parseSwitch<&Options::quantizeAttention>},
    {"keep-bf16", "LAYER,...", "Layers that are not quantized", Training,
     parseNames<&Options::keepBf16>},
    {"row-quantized", "TENSOR,...",
     "mxfp8: tokens and output gradients of grouped layers that arrive quantized along rows",
     Training, parseNames<&Options::rowQuantized>},
    {"inference", "", "Forward only, on weights that are quantized once", Training,
     parseSwitch<&Options::inference>},
    {"save", "all|minimal", "minimal recomputes casts, norms and activations in backward", Training,
     parseSave},
    {"reuse-weights", "",
     "Train on weights that quantize_weights casts, or the optimizer (its default)", Training,
     parseSwitch<&Options::reuseWeights>},
    {"fp32-gradients", "TENSOR,...", "Inputs and parameters whose gradients are FP32", Training,
     parseNames<&Options::fp32Gradients>},
    {"accumulated-gradients", "TENSOR,...",
     "Inputs and parameters whose gradients backward sums over microbatches", Training,
     parseNames<&Options::accumulatedGradients>},
    {"stats", "", "Also return each cast's amax, and counts of the values that it loses", Training,
     parseSwitch<&Options::statistics>},
    {"tp", "N", "Tensor parallelism: N ranks share the columns of GEMMs, and the heads", Training,
     parseInteger<&Options::tp, 1, limits::kGroupRanks>},
    {"sequence-parallel", "", "Between those GEMMs, the same ranks share the sequence", Training,
     parseSwitch<&Options::sequenceParallel>},
    {"cp", "N", "Context parallelism: N ranks share the sequence", Training,
     parseInteger<&Options::cp, 1, limits::kGroupRanks>},
    {"cp-comm-type", "a2a|p2p|all_gather",
     "How those ranks attend: by heads (the default), in a ring, or to gathered keys", Training,
     parseCpCommType},
    {"ep", "N", "Expert parallelism: N ranks share the experts, and the batch", Training,
     parseInteger<&Options::ep, 1, limits::kGroupRanks>},
    {"expert-capacity", "X",
     "Drop the rows that a rank sends to a rank past X even shares (default: drop none)", Training,
     parseNumber<&Options::expertCapacity>},
    {"overlap", "auto|always|never", "Run transfers beside GEMMs; auto does so where it should pay",
     Training, parseOverlap},
    {"link-bandwidth", "GB/S", "What a rank can send, for estimates (default 370)", Training,
     parseBandwidth},
    {"link-latency", "US", "The microseconds of each hop, for estimates (default 10)", Training,
     parseNumber<&Options::linkLatency>},

    {"target", "sm_NN", "The GPU architecture (default sm_90a)", CodeGeneration,
     parseTarget<&Options::target>},
    {"run-on", "sm_NN", "For tests: build the plan of --target so that it runs on this other GPU",
     CodeGeneration, parseTarget<&Options::runOn>},
    {"deterministic", "", "Make attention's gradient reproducible", CodeGeneration,
     parseSwitch<&Options::deterministic>},
    {"require-native", "", "Make each emulation or fallback an error", CodeGeneration,
     parseSwitch<&Options::requireNative>},
    {"require-fusion", "", "Make each declined fusion an error", CodeGeneration,
     parseSwitch<&Options::requireFusion>},
    {"nccl-sms", "N", "Multiprocessors that GEMMs leave free during a transfer (default 16)",
     CodeGeneration, parseInteger<&Options::ncclSms, 0, kMostNcclSms>},
    {"nccl-sms-always", "", "For measurements: leave them free in every GEMM", CodeGeneration,
     parseSwitch<&Options::ncclSmsAlways>, /*hidden=*/true},
    {"dump-dir", "DIR", "Write the IR of each phase, CUDA sources and cubins there", CodeGeneration,
     parseText<&Options::dumpDir>},
    {"gemms", "RULES", "Which GEMMs are generated: auto (the default), library, alone or fused",
     CodeGeneration, parseText<&Options::gemms>},
    {"attention", "CHOICE", "Who runs attention: auto (the default), library or generated",
     CodeGeneration, parseText<&Options::attention>},
    {"tuning", "FILE", "Take the choices that te-compile --tune wrote there", CodeGeneration,
     parseText<&Options::tuning>},
    {"schedule", "OVERRIDES", "For experiments; see te-schedule-kernels", CodeGeneration,
     parseText<&Options::schedule>, /*hidden=*/true},
};

const OptionInfo *findOption(StringRef name) {
  const auto *info = llvm::find_if(kOptions, [&](auto &option) { return option.name == name; });
  return info == std::end(kOptions) ? nullptr : info;
}

} // namespace

ArrayRef<OptionInfo> te::getOptionInfos() { return kOptions; }

Error te::setOption(CompileOptions &options, StringRef name, StringRef value) {
  const OptionInfo *info = findOption(name);
  if (!info)
    return llvm::createStringError("there is no option --" + name);
  CompileOptions changed = options;
  if (Error error = info->parse(changed, value))
    return llvm::createStringError("--" + name + " " + llvm::toString(std::move(error)));
  options = std::move(changed);
  return Error::success();
}

llvm::Expected<CompileOptions> te::parseOptions(ArrayRef<StringRef> words) {
  CompileOptions options;
  while (!words.empty()) {
    StringRef word = words.consume_front();
    if (!word.consume_front("--"))
      return llvm::createStringError("expected an option such as --recipe, not '" + word + "'");
    auto [name, value] = word.split('=');
    const OptionInfo *info = findOption(name);
    if (info && !info->valueName.empty() && !word.contains('=') && !words.empty())
      value = words.consume_front();
    if (Error error = setOption(options, name, value))
      return error;
  }
  return options;
}
