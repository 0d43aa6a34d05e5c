// Programs that are parts of another, as te-cut-at-amaxes makes them.

#ifndef TE_DIALECTS_TE_SEGMENTS_H
#define TE_DIALECTS_TE_SEGMENTS_H

#include "llvm/ADT/StringRef.h"

namespace mlir::te {

/// On a module: the name of the entry point that it is a part of. It has its recipe applied, and
/// its inputs and outputs may be whatever can be saved.
constexpr llvm::StringLiteral kSegmentAttr = "te.segment_of";

} // namespace mlir::te

#endif // TE_DIALECTS_TE_SEGMENTS_H
