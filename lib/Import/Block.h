// A pre-norm decoder block, as data: what the model families are read into and IR is built from.

#ifndef TE_LIB_IMPORT_BLOCK_H
#define TE_LIB_IMPORT_BLOCK_H

#include "dialects/te/Types.h"
#include "lib/Import/Config.h"
#include "te/Import/HuggingFace.h"
#include "te/Support/Limits.h"

namespace mlir::te {

/// One GEMM. It may join several linear layers of the checkpoint that share their input.
struct Projection {
  struct Part {
    StringRef module;
    int64_t outputs;
  };

  StringRef layer;
  SmallVector<Part, 3> parts;
  bool hasBias = false;
};

struct Rope {
  double base;
  /// Empty unless they are scaled.
  SmallVector<float> frequencies;
  /// The factor on each query and key.
  double amplitude = 1;
};

/// A router and gated MLPs, whose modules lie below that of the block's MLP.
struct Experts {
  int64_t count = 0, perToken = 0, inner = 0;
  bool renormalize = false;
};

/// Every StringRef is the name of a module of the checkpoint, below the block's prefix.
struct DecoderBlock {
  bool hasDropout() const { return attentionDropout > 0 || residualDropout > 0; }

  int64_t blocksInModel = 0;
  int64_t width = 0;
  /// Weights are [inputs, outputs], as in GPT-2's Conv1D, and not [outputs, inputs].
  bool inputsFirst = false;
  NormKind norm = NormKind::Rms;
  double epsilon = 0;
  float residualDropout = 0;

  StringRef attentionNorm, attention;
  Projection qkv, attentionOutput;
  int64_t heads = 0, kvHeads = 0, headDim = 0;
  /// Norms of each head, where the model has them.
  StringRef queryNorm, keyNorm;
  std::optional<Rope> rope;
  /// How many tokens a query sees, itself included.
  std::optional<int64_t> window;
  std::optional<double> attentionScale;
  float attentionDropout = 0;

  StringRef mlpNorm, mlp;
  Projection up, down;
  /// These take the place of `up` and `down`.
  std::optional<Experts> experts;
  Activation activation = Activation::Swiglu;
};

/// The result has no meaning if the file has failed.
DecoderBlock readDecoderBlock(const Config &config, const ImportOptions &options);

/// The rate of `key`, unless the options replace it.
float readDropout(const Config &config, StringRef key, double fallback,
                  const ImportOptions &options);

Rope readRope(const Config &config, int64_t headDim, double defaultBase);

OwningOpRef<ModuleOp> buildDecoderBlock(const DecoderBlock &block, const ImportOptions &options,
                                        Location origin);

} // namespace mlir::te

#endif // TE_LIB_IMPORT_BLOCK_H
