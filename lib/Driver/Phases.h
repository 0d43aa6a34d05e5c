// The pipeline, in the parts between which the driver dumps the IR.

#ifndef TE_LIB_DRIVER_PHASES_H
#define TE_LIB_DRIVER_PHASES_H

#include "mlir/Pass/PassManager.h"
#include "te/Driver/Options.h"

namespace mlir::te {

/// In the order in which they run. A program's level is the first phase that it has yet to pass.
enum class Phase : uint8_t { Training, Legalization, Kernels, Plan, Memory };

constexpr Phase kPhases[] = {Phase::Training, Phase::Legalization, Phase::Kernels, Phase::Plan,
                             Phase::Memory};

void buildPhase(OpPassManager &passes, Phase phase, const CompileOptions &options);

/// Refuses options that contradict each other, and those that only a phase before `first` reads.
llvm::Error checkOptions(const CompileOptions &options, Phase first);

} // namespace mlir::te

#endif // TE_LIB_DRIVER_PHASES_H
