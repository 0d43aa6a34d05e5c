#include "te/Driver/Registration.h"

#include "dialects/kernel/Ops.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Transforms/Passes.h"
#include "te/Attention/Passes.h"
#include "te/Kernel/Passes.h"
#include "te/Plan/Passes.h"
#include "te/Transforms/Passes.h"

using namespace mlir;

void te::registerDialects(DialectRegistry &registry) {
  registry.insert<func::FuncDialect, TEDialect, kernel::KernelDialect>();
}

void te::registerAllPasses() {
  registerCanonicalizerPass();
  registerCSEPass();
  registerSymbolDCEPass();
  registerTransformsPasses();
  registerKernelPasses();
  registerAttentionPasses();
  registerPlanPasses();
}
