// The passes before and after kernel generation: legalization for a target, and the plan.

#ifndef TE_PLAN_PASSES_H
#define TE_PLAN_PASSES_H

#include "dialects/te/Types.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace mlir::te {

/// The multiprocessors that NCCL gets while GEMMs run, unless the user says otherwise.
constexpr int64_t kDefaultNcclSms = 16;

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "te/Plan/Passes.h.inc"

} // namespace mlir::te

#endif // TE_PLAN_PASSES_H
