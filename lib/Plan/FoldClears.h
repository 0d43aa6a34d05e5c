// Saves the command that clears a few small buffers.

#ifndef TE_LIB_PLAN_FOLDCLEARS_H
#define TE_LIB_PLAN_FOLDCLEARS_H

#include "dialects/plan/Ops.h"
#include "llvm/ADT/StringSet.h"

namespace mlir::te {

/// Hands the small clears that open `entry` to the launch after them, unless that is persistent or
/// needs the zeros itself. A command of their own took 3.7 microseconds on an H200.
/// The `shared` kernels have other launches too, and so stay as they are.
void foldClears(plan::EntryOp entry, const SymbolTable &symbols, const llvm::StringSet<> &shared,
                const ProgramDims &dims);

} // namespace mlir::te

#endif // TE_LIB_PLAN_FOLDCLEARS_H
