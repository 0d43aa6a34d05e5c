// The ops of the te dialect.

#ifndef TE_DIALECTS_TE_OPS_H
#define TE_DIALECTS_TE_OPS_H

#include "dialects/te/Shape.h"
#include "dialects/te/Types.h"
#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/OpDefinition.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

#include "dialects/te/Interfaces.h.inc"

namespace mlir::te {

LogicalResult verifyKnownAttributes(Operation *op);

/// Keeps a misspelt attribute from passing as a discardable one, and so from being ignored.
template <typename Op>
struct KnownAttributes : OpTrait::TraitBase<Op, KnownAttributes> {
  static LogicalResult verifyTrait(Operation *op) { return verifyKnownAttributes(op); }
};

} // namespace mlir::te

#define GET_OP_CLASSES
#include "dialects/te/Ops.h.inc"

#endif // TE_DIALECTS_TE_OPS_H
