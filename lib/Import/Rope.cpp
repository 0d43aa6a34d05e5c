// The frequencies of rotary embeddings, under both spellings of their settings.

#include "lib/Import/Block.h"

#include <numbers>

using namespace mlir;
using namespace mlir::te;

/// `divisor` says by how much a frequency is slowed. It is asked for each pair in turn.
static SmallVector<float> scaleFrequencies(double base, int64_t headDim,
                                           function_ref<double(double)> divisor) {
  SmallVector<float> frequencies;
  for (int64_t channel = 0; channel < headDim; channel += 2) {
    double frequency = std::pow(base, -double(channel) / double(headDim));
    frequencies.push_back(float(frequency / divisor(frequency)));
  }
  return frequencies;
}

static double readOriginalContext(const Config &config, const Config &settings) {
  constexpr StringLiteral kKey = "original_max_position_embeddings";
  return config.has(kKey)     ? config.getPositive(kKey)
         : settings.has(kKey) ? settings.getPositive(kKey)
                              : config.getPositive("max_position_embeddings");
}

/// Pairs that turn often within the original context are kept, those that turn seldom are slowed
/// by `factor`, and those between are blended.
static SmallVector<float> readLlama3Frequencies(const Config &config, const Config &settings,
                                                double base, int64_t headDim) {
  double factor = settings.getPositive("factor");
  double seldom = settings.getPositive("low_freq_factor");
  double often = settings.getPositive("high_freq_factor");
  if (often <= seldom) {
    settings.reject("high_freq_factor", "must exceed 'low_freq_factor'");
    return {};
  }
  double context = readOriginalContext(config, settings);
  return scaleFrequencies(base, headDim, [&](double frequency) {
    double turns = context * frequency / (2 * std::numbers::pi);
    double kept = std::clamp((turns - seldom) / (often - seldom), 0.0, 1.0);
    return 1 / (kept + (1 - kept) / factor);
  });
}

static double readYarnAmplitude(const Config &settings, double factor) {
  auto grow = [&](double rate) { return 1 + 0.1 * rate * std::log(std::max(factor, 1.0)); };
  double rate = settings.getNonNegative("mscale", 0);
  double common = settings.getNonNegative("mscale_all_dim", 0);
  double amplitude = settings.getPositive(
      "attention_factor", rate > 0 && common > 0 ? grow(rate) / grow(common) : grow(1));
  // Its square scales the scores, in FP32.
  if (amplitude < 1e-9 || amplitude > 1e9)
    settings.reject("attention_factor", "must come to a number from 1e-9 to 1e9");
  return amplitude;
}

/// As for Llama 3, but the blend is linear in the number of the pair.
static Rope readYarn(const Config &config, const Config &settings, double base, int64_t headDim) {
  double context = readOriginalContext(config, settings);
  double factor = settings.isNull("factor")
                      ? config.getPositive("max_position_embeddings") / context
                      : settings.getPositive("factor");
  if (base <= 1) {
    (settings.has("rope_theta") ? settings : config).reject("rope_theta", "YaRN needs more than 1");
    return {base};
  }
  // The pair that turns so many times within the original context.
  auto findPair = [&](StringRef key, double fallback) {
    double frequency = 2 * std::numbers::pi * settings.getPositive(key, fallback) / context;
    return -std::log(frequency) / std::log(base) * double(headDim) / 2;
  };
  double first = findPair("beta_fast", 32), last = findPair("beta_slow", 1);
  if (settings.getFlag("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, double(headDim - 1));
  double span = last == first ? 0.001 : last - first;
  auto divisor = [&, pair = 0](double) mutable {
    double slowed = std::clamp((pair++ - first) / span, 0.0, 1.0);
    return 1 / (1 - slowed + slowed / factor);
  };
  return {base, scaleFrequencies(base, headDim, divisor), readYarnAmplitude(settings, factor)};
}

static void requireWholeHeads(const Config &config) {
  if (config.getPositive("partial_rotary_factor", 1) != 1)
    config.reject("partial_rotary_factor", "this model type rotates whole heads");
}

Rope te::readRope(const Config &config, int64_t headDim, double defaultBase) {
  requireWholeHeads(config);
  double base = config.getPositive("rope_theta", defaultBase);
  std::optional<Config> settings =
      config.getObject(config.getObject("rope_scaling") ? "rope_scaling" : "rope_parameters");
  if (!settings)
    return {base};

  for (StringRef key : settings->getObjectKeys())
    settings->fail(key, "is not supported: all types of layer must share their RoPE settings");
  requireWholeHeads(*settings);
  base = settings->getPositive("rope_theta", base);
  StringRef typeKey = settings->has("rope_type") ? "rope_type" : "type";
  StringRef type = settings->getString(typeKey, "default");
  if (type == "llama3")
    return {base, readLlama3Frequencies(config, *settings, base, headDim)};
  if (type == "yarn")
    return readYarn(config, *settings, base, headDim);
  if (type == "linear") {
    double factor = settings->getPositive("factor");
    return {base, scaleFrequencies(base, headDim, [&](double) { return factor; })};
  }
  if (!settings->has(typeKey) && settings->has("factor"))
    settings->fail("factor", "has no effect without 'rope_type'");
  if (type != "default")
    settings->reject(typeKey, "the supported kinds of RoPE are default, linear, llama3, yarn");
  return {base};
}
