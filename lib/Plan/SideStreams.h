// Which commands run beside the rest of an entry.

#ifndef TE_LIB_PLAN_SIDESTREAMS_H
#define TE_LIB_PLAN_SIDESTREAMS_H

#include "dialects/plan/Ops.h"

namespace mlir::te {

/// Gives side streams to the GEMMs that would leave many multiprocessors idle and that no command
/// waits for, and to the large kernels just before an attention that does not need them.
void useSideStreams(plan::EntryOp entry, const SymbolTable &symbols, const ProgramDims &dims);

} // namespace mlir::te

#endif // TE_LIB_PLAN_SIDESTREAMS_H
