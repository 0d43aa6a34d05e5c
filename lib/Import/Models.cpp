// What a configuration says of the parts around the blocks. Defaults are those of transformers.

#include "lib/Import/Model.h"
#include "te/Import/ModelNames.h"

using namespace mlir;
using namespace mlir::te;

/// More would have more parameters than an entry point can take.
constexpr int64_t kMaxBlocks = 1024;

static void readGpt2Ends(const Config &config, const ImportOptions &options, DecoderModel &model) {
  model.vocabulary = config.getSize("vocab_size", 50257);
  model.embedding = model::kGpt2Embedding;
  model.positionEmbedding = "transformer.wpe.weight";
  StringRef key = config.has("max_position_embeddings") ? "max_position_embeddings" : "n_positions";
  model.learnedPositions = config.getSize(key, 1024);
  // A batch may be longer than each of the documents in it.
  if (!options.documents && options.seq > model.learnedPositions)
    config.reject(key, "--seq is " + Twine(options.seq) + ", and the model has learned only " +
                           Twine(model.learnedPositions) + " positions");
  if (options.cache > model.learnedPositions)
    config.reject(key, "--cache is " + Twine(*options.cache) + ", and the model has learned only " +
                           Twine(model.learnedPositions) + " positions");
  model.embeddingDropout = readDropout(config, "embd_pdrop", 0.1, options);
  model.blockList = "transformer.h";
  model.finalNorm = "transformer.ln_f";
  model.isTied = config.getFlag("tie_word_embeddings", true);
}

static void readLlamaEnds(const Config &config, bool isQwen, DecoderModel &model) {
  int64_t vocabulary = model.vocabulary = config.getSize("vocab_size", isQwen ? 151936 : 32000);
  model.embedding = model::kLlamaEmbedding;
  // A negative one counts from the end, as in PyTorch.
  if (StringRef key = "pad_token_id"; config.has(key))
    model.paddingToken =
        (config.getInteger(key, -vocabulary, vocabulary - 1) + vocabulary) % vocabulary;
  model.blockList = "model.layers";
  model.finalNorm = "model.norm";
  model.isTied = config.getFlag("tie_word_embeddings", false);
}

static float readBalancing(const Config &config, const ImportOptions &options,
                           const DecoderModel &model) {
  if (llvm::none_of(model.blocks,
                    [](const DecoderBlock &block) { return block.experts.has_value(); })) {
    if (options.balancing)
      config.reject("model_type", "--balancing-loss needs a model with experts");
    return 0;
  }
  if (options.balancing)
    return float(*options.balancing);
  if (!config.getFlag("output_router_logits", false))
    return 0;
  return float(config.getNonNegative("router_aux_loss_coef", 0.001));
}

DecoderModel te::readDecoderModel(const Config &config, const ImportOptions &options) {
  DecoderModel model;
  ImportOptions ofBlock = options;
  ofBlock.layer = 0;
  int64_t count = readDecoderBlock(config, ofBlock).blocksInModel;
  StringRef type = config.getString("model_type");
  if (count > kMaxBlocks)
    config.reject(config.has("num_hidden_layers") ? "num_hidden_layers" : "n_layer",
                  "a whole model may have at most " + Twine(kMaxBlocks) + " blocks");
  for (int64_t layer = 0; layer < count && !config.hasFailed(); ++layer) {
    ofBlock.layer = layer;
    model.blocks.push_back(readDecoderBlock(config, ofBlock));
  }
  if (type == "gpt2")
    readGpt2Ends(config, options, model);
  else
    readLlamaEnds(config, type.starts_with("qwen"), model);
  model.balancing = readBalancing(config, options, model);
  return model;
}
