// Holds the generated definitions, which are slow to compile, and little else.

#include "dialects/kernel/Ops.h"

#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::te::kernel;

#include "dialects/kernel/Dialect.cpp.inc"
#include "dialects/kernel/Enums.cpp.inc"

#define GET_ATTRDEF_CLASSES
#include "dialects/kernel/Attributes.cpp.inc"

#define GET_TYPEDEF_CLASSES
#include "dialects/kernel/Types.cpp.inc"

#define GET_OP_CLASSES
#include "dialects/kernel/Ops.cpp.inc"

void KernelDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "dialects/kernel/Attributes.cpp.inc"
      >();
  addTypes<
#define GET_TYPEDEF_LIST
#include "dialects/kernel/Types.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "dialects/kernel/Ops.cpp.inc"
      >();
}
