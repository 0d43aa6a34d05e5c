// The command line of te-run.

#ifndef TE_LIB_RUNNER_RUNOPTIONS_H
#define TE_LIB_RUNNER_RUNOPTIONS_H

#include "TrainingOptions.h"
#include "te/Driver/Options.h"
#include "te/Runner/Backend.h"

namespace mlir::te::runner {

struct RunOptions {
  std::string file;
  Device device;
  bool asIs;
  CompileOptions compile;
  /// For each OptionGroup, the name of a flag that was given.
  std::map<OptionGroup, std::string> compileFlags;
  /// The flags of the config and of the training pipeline that were given, with their values.
  std::map<std::string, std::string> modelFlags;

  std::vector<std::string> inputs;
  /// Safetensors files.
  std::vector<std::string> weights;
  /// They are those of the folder that was given as FILE, so --inputs may replace them.
  bool weightsAreImplied = false;
  std::string data;
  /// Whether a tensor that no file has is drawn at random.
  bool fillMissing;
  std::vector<std::pair<std::string, int64_t>> sizes;
  uint64_t seed;

  int64_t steps;
  std::vector<std::string> entries;
  bool record;
  std::optional<float> learningRate;
  TrainingOptions training;

  std::string outputs;
  /// Quantized outputs are written as they lie in device memory.
  bool rawOutputs;
  bool check;
  std::optional<double> tolerance;
  bool benchmark;
  bool compareRecipes;

  PeerOptions peers;
  /// The name of a flag that was given for them, if any.
  std::string peerFlag;
};

/// Exits after --help, and for flags that cannot be parsed.
llvm::Expected<RunOptions> parseCommandLine(int argc, char **argv, ArrayRef<Device> devices);

} // namespace mlir::te::runner

#endif // TE_LIB_RUNNER_RUNOPTIONS_H
