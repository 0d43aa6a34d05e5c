#include "te/Kernel/Passes.h"
using namespace mlir;
namespace {
struct Unfinished : PassWrapper<Unfinished, OperationPass<ModuleOp>> {
  StringRef name;
  Unfinished(StringRef name) : name(name) {}
  StringRef getArgument() const override { return name; }
  void runOnOperation() override { getOperation().emitError("the kernel passes have not landed yet"); signalPassFailure(); }
};
}
std::unique_ptr<Pass> te::createFormKernelsPass() { return std::make_unique<Unfinished>("te-form-kernels"); }
std::unique_ptr<Pass> te::createScheduleKernelsPass() { return std::make_unique<Unfinished>("te-schedule-kernels"); }
std::unique_ptr<Pass> te::createBatchKernelsPass() { return std::make_unique<Unfinished>("te-batch-kernels"); }
void te::buildKernelPipeline(OpPassManager &passes, const KernelOptions &) { passes.addPass(createFormKernelsPass()); }
