// Cuts an entry point into programs, between which the caller does work of its own.

#ifndef TE_TRANSFORMS_SEGMENTS_H
#define TE_TRANSFORMS_SEGMENTS_H

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::te {

/// Replaces `entry` by a run of nested modules, each with a @forward. The results of an op that
/// `isCut` are read only by later ones. With `isolates`, such ops share a module with no others.
void cutIntoSegments(func::FuncOp entry, function_ref<bool(Operation *)> isCut, bool isolates);

} // namespace mlir::te

#endif // TE_TRANSFORMS_SEGMENTS_H
