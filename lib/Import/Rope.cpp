// The frequencies of rotary embeddings, under both spellings of their settings.

#include "lib/Import/Block.h"

#include <numbers>

using namespace mlir;
using namespace mlir::te;

/// `divisor` says by how much a frequency is slowed.
static SmallVector<float> scaleFrequencies(double base, int64_t headDim,
                                           function_ref<double(double)> divisor) {
  SmallVector<float> frequencies;
  for (int64_t channel = 0; channel < headDim; channel += 2) {
    double frequency = std::pow(base, -double(channel) / double(headDim));
    frequencies.push_back(float(frequency / divisor(frequency)));
  }
  return frequencies;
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
  constexpr StringLiteral kContextKey = "original_max_position_embeddings";
  double context = config.has(kContextKey)     ? config.getPositive(kContextKey)
                   : settings.has(kContextKey) ? settings.getPositive(kContextKey)
                                               : config.getPositive("max_position_embeddings");
  return scaleFrequencies(base, headDim, [&](double frequency) {
    double turns = context * frequency / (2 * std::numbers::pi);
    double kept = std::clamp((turns - seldom) / (often - seldom), 0.0, 1.0);
    return 1 / (kept + (1 - kept) / factor);
  });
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
  if (type == "linear") {
    double factor = settings->getPositive("factor");
    return {base, scaleFrequencies(base, headDim, [&](double) { return factor; })};
  }
  if (!settings->has(typeKey) && settings->has("factor"))
    settings->fail("factor", "has no effect without 'rope_type'");
  if (type != "default")
    settings->reject(typeKey, "the supported kinds of RoPE are default, linear, llama3");
  return {base};
}
