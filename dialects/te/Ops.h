// The ops of the te dialect.

#ifndef TE_DIALECTS_TE_OPS_H
#define TE_DIALECTS_TE_OPS_H

#include "dialects/te/Shape.h"
#include "dialects/te/Traits.h"
#include "dialects/te/Types.h"
#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/OpDefinition.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/Interfaces/ControlFlowInterfaces.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

#include "dialects/te/Interfaces.h.inc"

namespace mlir::te {
/// Attention's regions are told apart by their first argument, which is a score or a position.
Block *findAttentionBody(MutableArrayRef<Region> bodies, bool isMask);
} // namespace mlir::te

#define GET_OP_CLASSES
#include "dialects/te/Ops.h.inc"

namespace mlir::te {

/// On any op: what reports and the names of kernels call it.
constexpr StringLiteral kLabelAttr = "te.label";

/// The ops that `op` stands for, built before it and labelled after it.
SmallVector<Value> decompose(OpBuilder &builder, CompositeOpInterface op);

} // namespace mlir::te

#endif // TE_DIALECTS_TE_OPS_H
