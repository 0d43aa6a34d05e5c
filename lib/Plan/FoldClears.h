// Saves the command that clears a few small buffers.

#ifndef TE_LIB_PLAN_FOLDCLEARS_H
#define TE_LIB_PLAN_FOLDCLEARS_H

#include "dialects/plan/Ops.h"

namespace mlir::te {

/// Hands the small clears that open `entry` to the launch after them, if that runs only device
/// calls and does not need the zeros itself. Tile programs and GEMMs keep the grids they were tuned
/// with.
void foldClears(plan::EntryOp entry, const SymbolTable &symbols);

} // namespace mlir::te

#endif // TE_LIB_PLAN_FOLDCLEARS_H
