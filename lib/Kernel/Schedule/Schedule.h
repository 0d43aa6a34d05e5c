// Chooses schedules.

#ifndef TE_LIB_KERNEL_SCHEDULE_SCHEDULE_H
#define TE_LIB_KERNEL_SCHEDULE_SCHEDULE_H

#include "dialects/kernel/Ops.h"
#include "te/Target/Target.h"

namespace mlir::te::kernel {

/// Settings that replace the scheduler's own. They are still rounded to what is legal.
struct Preferences {
  std::optional<int64_t> threads, threadsPerRow, width, tileRows, rowsPerThread, prefetch,
      occupancy, reversed;
};

/// The `schedule` option of te-schedule-kernels.
class Overrides {
public:
  static llvm::Expected<Overrides> parse(StringRef text);

  Preferences getFor(StringRef kernelName) const;

private:
  struct Setting {
    std::string pattern;
    std::optional<int64_t> Preferences::*key;
    int64_t value;
  };

  SmallVector<Setting> settings;
};

/// Gives a schedule to each tile program of `kernel` that has none. Sums over columns are left for
/// the caller to make partial, unless the kernel only `folds` partial sums.
LogicalResult scheduleKernel(KernelOp kernel, const ProgramDims &dims, const Target &target,
                             const Preferences &preferences, bool folds);

/// Makes the sums of a scheduled call that span CTAs partial, and adds a kernel that folds them.
LogicalResult foldSums(CallOp call, SymbolTable &symbols, const ProgramDims &dims,
                       const Target &target);

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_SCHEDULE_SCHEDULE_H
