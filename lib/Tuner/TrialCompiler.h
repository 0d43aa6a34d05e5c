// Compiles one program under many choices at once.

#ifndef TE_LIB_TUNER_TRIALCOMPILER_H
#define TE_LIB_TUNER_TRIALCOMPILER_H

#include "te/Tuner/Tuner.h"

namespace mlir::te::tuner {

struct Trial {
  SettingsByKey config;
  /// None if there is an `error`.
  std::optional<Compilation> compilation;
  std::string error;
};

class TrialCompiler {
public:
  TrialCompiler(ModuleOp module, CompileOptions options, KernelCompiler &kernelCompiler);

  /// Fills in each trial from its choices. `progress` hears how many are done.
  void compile(MutableArrayRef<Trial> trials, function_ref<void(size_t)> progress);

private:
  llvm::Expected<Compilation> compileOne(const SettingsByKey &config) const;

  /// The program as text, since each thread needs a context of its own.
  std::string source;
  CompileOptions options;
  std::unique_ptr<KernelCompiler> kernels;
};

} // namespace mlir::te::tuner

#endif // TE_LIB_TUNER_TRIALCOMPILER_H
