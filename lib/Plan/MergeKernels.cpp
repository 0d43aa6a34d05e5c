#include "te/Plan/Passes.h"

#include "dialects/plan/Ops.h"
#include "llvm/ADT/SetVector.h"

namespace mlir::te {
#define GEN_PASS_DEF_MERGEKERNELSPASS
#include "te/Plan/Passes.h.inc"
} // namespace mlir::te

using namespace mlir;
using namespace mlir::te;

namespace {

bool areEqual(kernel::KernelOp lhs, kernel::KernelOp rhs) {
  return OperationEquivalence::isRegionEquivalentTo(&lhs.getRegion(), &rhs.getRegion(),
                                                    OperationEquivalence::IgnoreLocations);
}

struct MergeKernelsPass : te::impl::MergeKernelsPassBase<MergeKernelsPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    SetVector<kernel::KernelOp> kept;
    module.walk([&](plan::LaunchOp launch) {
      kernel::KernelOp kernel = plan::getKernel(launch);
      const auto *equal =
          llvm::find_if(kept, [&](kernel::KernelOp other) { return areEqual(kernel, other); });
      if (equal == kept.end())
        kept.insert(kernel);
      else
        launch.setKernel(kernel::KernelOp(*equal).getSymName());
    });
    for (auto kernel : llvm::make_early_inc_range(module.getOps<kernel::KernelOp>()))
      if (!kept.contains(kernel) && SymbolTable::symbolKnownUseEmpty(kernel, module))
        kernel.erase();
  }
};

} // namespace
