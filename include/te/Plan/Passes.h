// The passes before and after kernel generation: legalization for a target, and the plan.

#ifndef TE_PLAN_PASSES_H
#define TE_PLAN_PASSES_H

#include "dialects/te/Types.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"
#include "te/Target/Speeds.h"

namespace mlir::te {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "te/Plan/Passes.h.inc"

} // namespace mlir::te

#endif // TE_PLAN_PASSES_H
