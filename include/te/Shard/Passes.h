#ifndef TE_SHARD_PASSES_H
#define TE_SHARD_PASSES_H

#include "dialects/te/Types.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

#include "te/Target/Speeds.h"
#include <cmath>

namespace mlir::te {

/// The statistic that counts the rows for which experts had no room. Those of later dispatches have
/// a suffix.
constexpr llvm::StringLiteral kDroppedRows = "dropped_rows";

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "te/Shard/Passes.h.inc"

} // namespace mlir::te

#endif // TE_SHARD_PASSES_H
