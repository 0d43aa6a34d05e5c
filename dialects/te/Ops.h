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

#define GET_OP_CLASSES
#include "dialects/te/Ops.h.inc"

#endif // TE_DIALECTS_TE_OPS_H
