// The compiler, from a source to an artifact. Nothing here prints: an error carries one message,
// which starts with its source location where it has one.

#ifndef TE_DRIVER_COMPILER_H
#define TE_DRIVER_COMPILER_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"
#include "te/Driver/KernelCompiler.h"
#include "te/Driver/Options.h"
#include "te/Driver/Report.h"
#include "te/Support/Files.h"

namespace mlir::te {

/// A single-threaded context with the project's dialects loaded.
std::unique_ptr<MLIRContext> createContext();

/// Whether `source` is taken for a Hugging Face config.json: its name ends in ".json", or its text
/// starts with a brace.
bool isConfig(llvm::MemoryBufferRef source);

/// Parses MLIR, or imports a config. It reads the options of OptionGroup::Config.
llvm::Expected<OwningOpRef<ModuleOp>>
parseSource(MLIRContext &context, llvm::MemoryBufferRef source, const CompileOptions &options);

/// As parseSource, from a file, or from standard input if `path` is "-".
llvm::Expected<OwningOpRef<ModuleOp>> loadSource(MLIRContext &context, StringRef path,
                                                 const CompileOptions &options);

/// Takes `module` to what the interpreter runs: every entry point, with the recipe applied. Steps
/// that it has been through already are left out. It reads the options of OptionGroup::Training.
llvm::Error runTrainingPipeline(ModuleOp module, const CompileOptions &options);

struct Compilation {
  /// The bytes of a .tem file.
  std::string artifact;
  Report report;
};

/// Runs the whole pipeline, the training pipeline included, on a copy of `module`.
llvm::Expected<Compilation> compile(ModuleOp module, const CompileOptions &options,
                                    KernelCompiler &kernelCompiler);

/// As above, with NVRTC.
llvm::Expected<Compilation> compile(ModuleOp module, const CompileOptions &options);

/// As compile, without the training pipeline: the entry points are those that `module` has. It
/// reads only the options of OptionGroup::CodeGeneration.
llvm::Expected<Compilation> compileAsIs(ModuleOp module, const CompileOptions &options,
                                        KernelCompiler &kernelCompiler);

/// The CUDA C++ of each kernel in `module`, which must be scheduled.
llvm::Expected<std::vector<KernelSource>> emitKernels(ModuleOp module);

} // namespace mlir::te

#endif // TE_DRIVER_COMPILER_H
