// The passes that turn te ops into scheduled kernels.

#ifndef TE_KERNEL_PASSES_H
#define TE_KERNEL_PASSES_H

#include "dialects/kernel/Ops.h"
#include "mlir/Pass/Pass.h"

namespace mlir::te {

#define GEN_PASS_DECL
#include "te/Kernel/Passes.h.inc"

#define GEN_PASS_REGISTRATION
#include "te/Kernel/Passes.h.inc"

struct KernelOptions {
  std::string target = "sm_90a";
  /// The `schedule` option of te-schedule-kernels.
  std::string schedule;
  /// The `gemms` option of te-generate-gemms.
  std::string gemms;
};

void buildKernelPipeline(OpPassManager &passes, const KernelOptions &options);

} // namespace mlir::te

#endif // TE_KERNEL_PASSES_H
