// The names that a program gives the state of delayed scaling.

#ifndef TE_DIALECTS_TE_DELAYEDNAMES_H
#define TE_DIALECTS_TE_DELAYEDNAMES_H

#include "llvm/ADT/StringRef.h"

namespace mlir::te {

constexpr llvm::StringLiteral kScaleName = "scale", kAmaxHistoryName = "amax_history";

} // namespace mlir::te

#endif // TE_DIALECTS_TE_DELAYEDNAMES_H
