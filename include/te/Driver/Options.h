// What a user can ask of the compiler.

#ifndef TE_DRIVER_OPTIONS_H
#define TE_DRIVER_OPTIONS_H

#include "dialects/te/Types.h"
#include "llvm/Support/Error.h"

namespace mlir::te {

enum class Overlap : uint8_t { Auto, Always, Never };

/// An unset option takes its default. One that is set and cannot take effect is an error.
struct CompileOptions {
  // For a Hugging Face config.json.
  std::optional<int64_t> batch;
  std::optional<int64_t> seq;
  std::optional<int64_t> documents;
  std::optional<int64_t> cache;
  std::optional<double> dropout;
  std::optional<int64_t> layer;
  bool wholeModel = false;
  bool quantizeHead = false;
  std::optional<double> labelSmoothing;
  std::optional<double> logitSoftcap;
  std::optional<double> zLoss;
  std::optional<int64_t> lossChunk;
  std::optional<double> balancingLoss;
  /// Whether a whole model has an entry point for its loss without dropout.
  bool evaluation = false;
  /// Whether a whole model has a step of AdamW.
  bool optimizer = false;
  std::optional<double> adamBeta1;
  std::optional<double> adamBeta2;
  std::optional<double> adamEpsilon;
  std::optional<double> weightDecay;
  std::optional<double> maxGradNorm;
  /// Whether the optimizer's state is BF16, and not FP32.
  std::optional<bool> narrowState;
  bool accumulate = false;
  std::optional<bool> fuseGradNorm;

  // For the training pipeline.
  std::optional<RecipeKind> recipe;
  std::optional<Fp8Format> fp8Format;
  std::optional<int64_t> margin;
  std::optional<int64_t> amaxHistory;
  std::optional<AmaxAlgorithm> amaxAlgorithm;
  std::optional<double> amaxEpsilon;
  std::optional<bool> powerOfTwoScales;
  std::optional<bool> squareWeights;
  std::optional<bool> hadamard;
  std::optional<bool> stochasticRounding;
  bool teExact = false;
  bool quantizeAttention = false;
  /// Layers that stay in BF16 whatever the recipe.
  std::vector<std::string> keepBf16;
  /// Tokens and output gradients of grouped layers that arrive as rowwise MXFP8.
  std::vector<std::string> rowQuantized;
  bool inference = false;
  bool saveMinimal = false;
  std::optional<bool> reuseWeights;
  /// Inputs and parameters whose gradients are not rounded to their own type.
  std::vector<std::string> fp32Gradients;
  /// Those whose gradients the backward pass adds to what the caller's tensors hold.
  std::vector<std::string> accumulatedGradients;
  bool statistics = false;

  // For te-shard, which the training pipeline starts with.
  std::optional<int64_t> tp;
  bool sequenceParallel = false;
  std::optional<int64_t> cp;
  /// "a2a", "p2p" or "all_gather".
  std::optional<std::string> cpCommType;
  std::optional<int64_t> ep;
  std::optional<double> expertCapacity;
  std::optional<Overlap> overlap;
  /// In GB/s, and microseconds for each hop.
  std::optional<double> linkBandwidth;
  std::optional<double> linkLatency;

  // For code generation.
  std::string target = "sm_90a";
  /// Another target, for which the kernels of this one's plan are compiled.
  std::optional<std::string> runOn;
  bool deterministic = false;
  bool requireNative = false;
  bool requireFusion = false;
  std::string gemms;
  std::string attention;
  std::string schedule;
  /// The path of a tuning file.
  std::string tuning;
  std::string dumpDir;
  std::optional<int64_t> ncclSms;
  bool ncclSmsAlways = false;
};

enum class OptionGroup : uint8_t { Config, Training, CodeGeneration };

/// One option by the name that flags, pipeline options and the C API share.
struct OptionInfo {
  StringLiteral name;
  /// Stands for the value in help. A switch has none, and takes "", "true" or "false".
  StringLiteral valueName;
  StringLiteral help;
  OptionGroup group;
  llvm::Error (*parse)(CompileOptions &options, StringRef value);
  bool hidden = false;
};

ArrayRef<OptionInfo> getOptionInfos();

/// Sets the option `name`, such as "recipe", from the text of its value.
llvm::Error setOption(CompileOptions &options, StringRef name, StringRef value);

/// Reads words such as {"--recipe", "delayed", "--batch=2", "--inference"}.
llvm::Expected<CompileOptions> parseOptions(ArrayRef<StringRef> words);

} // namespace mlir::te

#endif // TE_DRIVER_OPTIONS_H
