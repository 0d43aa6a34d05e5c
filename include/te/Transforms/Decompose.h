// Decomposing only some composites, for a pass that has no rule for them.

#ifndef TE_TRANSFORMS_DECOMPOSE_H
#define TE_TRANSFORMS_DECOMPOSE_H

#include "dialects/te/Ops.h"

namespace mlir::te {

/// Calls `shouldDecompose` on each op in order. A composite for which it holds is replaced by its
/// decomposition, whose ops are the next to be seen.
void decomposeIf(Block &block, function_ref<bool(Operation *)> shouldDecompose);

} // namespace mlir::te

#endif // TE_TRANSFORMS_DECOMPOSE_H
