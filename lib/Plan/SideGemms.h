// Which GEMMs run beside the rest of an entry.

#ifndef TE_LIB_PLAN_SIDEGEMMS_H
#define TE_LIB_PLAN_SIDEGEMMS_H

#include "dialects/plan/Ops.h"

namespace mlir::te {

/// Gives streams of their own to the GEMMs that would leave many multiprocessors idle and that no
/// command waits for, as the weight gradients of narrow layers do.
void moveGemmsAside(plan::EntryOp entry, const ProgramDims &dims);

} // namespace mlir::te

#endif // TE_LIB_PLAN_SIDEGEMMS_H
