// Gradients that the backward pass sums over microbatches.

#ifndef TE_DIALECTS_TE_MICROBATCHES_H
#define TE_DIALECTS_TE_MICROBATCHES_H

#include "llvm/ADT/StringRef.h"

namespace mlir::te {

/// An I32 scalar input: how many gradients are in the sums already. At 0 they are overwritten.
constexpr llvm::StringLiteral kMicrobatchName = "microbatch";

} // namespace mlir::te

#endif // TE_DIALECTS_TE_MICROBATCHES_H
