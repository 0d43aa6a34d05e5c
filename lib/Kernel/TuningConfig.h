// What a tuning says of the GEMMs and kernels of a module.

#ifndef TE_LIB_KERNEL_TUNINGCONFIG_H
#define TE_LIB_KERNEL_TUNINGCONFIG_H

#include "dialects/kernel/Annotations.h"
#include "dialects/te/Ops.h"
#include "lib/Kernel/Gemm/GemmRules.h"
#include "lib/Kernel/Schedule/Schedule.h"

namespace mlir::te::kernel {

/// Such as "kernel add,norm: bf16[64x768] -> bf16[64x768]".
std::string getKernelKey(CallOp call);
/// Such as "gemm fprop: bf16[64x768], bf16[256x768] -> bf16[64x256], then gelu". `reader`, which
/// may be null, is the kernel that could be its epilogue.
std::string getGemmKey(GemmOpInterface gemm, CallOp reader);

class TuningConfig {
public:
  /// There are none unless the module has kTuningConfigAttr.
  static FailureOr<TuningConfig> read(ModuleOp module);

  GemmChoice getGemm(StringRef key, const GemmChoice &otherwise) const;
  Preferences getSchedule(StringRef key, const Preferences &otherwise) const;

  /// Gives `op` its kTuningKeysAttr, if the module has a config.
  void markKeys(Operation *op, ArrayRef<StringRef> keys) const;

private:
  bool given = false;
  llvm::StringMap<GemmChoice> gemms;
  llvm::StringMap<Preferences> schedules;
};

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_TUNINGCONFIG_H
