#ifndef TE_ATTENTION_PASSES_TD
#define TE_ATTENTION_PASSES_TD

include "mlir/Pass/PassBase.td"

#endif // TE_ATTENTION_PASSES_TD
