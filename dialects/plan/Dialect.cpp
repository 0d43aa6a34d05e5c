// Holds the generated definitions, which are slow to compile, and little else.

#include "dialects/plan/Ops.h"

#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::te::plan;

#include "dialects/plan/Dialect.cpp.inc"
#include "dialects/plan/Enums.cpp.inc"

#define GET_TYPEDEF_CLASSES
#include "dialects/plan/Types.cpp.inc"

#define GET_OP_CLASSES
#include "dialects/plan/Ops.cpp.inc"

void PlanDialect::initialize() {
  addTypes<EventType>();
  addOperations<
#define GET_OP_LIST
#include "dialects/plan/Ops.cpp.inc"
      >();
}
