#include "TrialCompiler.h"

#include "llvm/Support/ThreadPool.h"

#include <future>
#include <mutex>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::tuner;

namespace {

/// Compiles each source once, however many trials ask for it at the same time.
class SharedKernels : public KernelCompiler {
public:
  explicit SharedKernels(KernelCompiler &compiler) : compiler(compiler) {}

  llvm::Expected<std::vector<KernelBinary>> compile(ArrayRef<KernelSource> sources,
                                                    StringRef target) override {
    std::vector<KernelBinary> binaries;
    for (const std::shared_future<Result> &future : start(sources, target)) {
      const Result &result = future.get();
      if (!result.error.empty())
        return llvm::createStringError(result.error);
      binaries.push_back(result.binary);
    }
    return binaries;
  }

private:
  struct Result {
    KernelBinary binary;
    std::string error;
  };

  std::vector<std::shared_future<Result>> start(ArrayRef<KernelSource> sources, StringRef target) {
    const std::scoped_lock lock(mutex);
    std::vector<std::shared_future<Result>> futures;
    for (const KernelSource &source : sources) {
      std::shared_future<Result> &future = started[source.text];
      if (!future.valid())
        future = threads.async([this, source, name = target.str()] {
          llvm::Expected<std::vector<KernelBinary>> binaries = compiler.compile(source, name);
          return binaries ? Result{binaries->front()}
                          : Result{.error = llvm::toString(binaries.takeError())};
        });
      futures.push_back(future);
    }
    return futures;
  }

  KernelCompiler &compiler;
  std::mutex mutex;
  llvm::StringMap<std::shared_future<Result>> started;
  llvm::DefaultThreadPool threads;
};

} // namespace

TrialCompiler::TrialCompiler(ModuleOp module, CompileOptions given, KernelCompiler &kernelCompiler)
    : options(std::move(given)), kernels(std::make_unique<SharedKernels>(kernelCompiler)) {
  llvm::raw_string_ostream os(source);
  module.print(os, OpPrintingFlags().assumeVerified().enableDebugInfo());
  options.tuning.clear();
  options.dumpDir.clear();
  // A trial may ask for a fusion that cannot be had. Such a choice is never kept.
  options.requireFusion = false;
}

llvm::Expected<Compilation> TrialCompiler::compileOne(const SettingsByKey &config) const {
  std::unique_ptr<MLIRContext> context = createContext();
  auto module = parseSource(*context, llvm::MemoryBufferRef(source, "<trial>"), {});
  if (!module)
    return module.takeError();
  setTuningConfig(**module, config);
  return compileAsIs(**module, options, *kernels);
}

void TrialCompiler::compile(MutableArrayRef<Trial> trials, function_ref<void(size_t)> progress) {
  std::mutex mutex;
  size_t done = 0;
  llvm::DefaultThreadPool threads;
  for (Trial &trial : trials)
    threads.async([&] {
      if (llvm::Error error = compileOne(trial.config).moveInto(trial.compilation))
        trial.error = llvm::toString(std::move(error));
      const std::scoped_lock lock(mutex);
      progress(++done);
    });
  threads.wait();
}
