#ifndef TE_PLAN_PASSES_TD
#define TE_PLAN_PASSES_TD

include "mlir/Pass/PassBase.td"

#endif // TE_PLAN_PASSES_TD
