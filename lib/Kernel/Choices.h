// What a tuning says of the GEMMs and kernels of a module.

#ifndef TE_LIB_KERNEL_CHOICES_H
#define TE_LIB_KERNEL_CHOICES_H

#include "dialects/kernel/Annotations.h"
#include "dialects/te/Ops.h"
#include "lib/Kernel/Gemm/GemmRules.h"
#include "lib/Kernel/Schedule/Schedule.h"

namespace mlir::te::kernel {

/// Such as "kernel add,norm: bf16[64x768] -> bf16[64x768]".
std::string getKernelPart(CallOp call);
/// Such as "gemm fprop: bf16[64x768], bf16[256x768] -> bf16[64x256], then gelu". `reader`, which
/// may be null, is the kernel that could be its epilogue.
std::string getGemmPart(GemmOpInterface gemm, CallOp reader);

class Choices {
public:
  /// There are none unless the module has kChoicesAttr.
  static FailureOr<Choices> read(ModuleOp module);

  GemmChoice getGemm(StringRef part, const GemmChoice &otherwise) const;
  Preferences getSchedule(StringRef part, const Preferences &otherwise) const;

  /// Gives `op` its kPartsAttr, if the module has choices.
  void markParts(Operation *op, ArrayRef<StringRef> parts) const;

private:
  bool given = false;
  llvm::StringMap<GemmChoice> gemms;
  llvm::StringMap<Preferences> schedules;
};

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_CHOICES_H
