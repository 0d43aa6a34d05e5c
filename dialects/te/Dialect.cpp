// Holds the generated op definitions, which are slow to compile, and little else.

#include "dialects/te/EntryPoints.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace mlir::te;

#include "dialects/te/Dialect.cpp.inc"

#define GET_OP_CLASSES
#include "dialects/te/Ops.cpp.inc"

void TEDialect::initialize() {
  registerAttributesAndTypes();
  addOperations<
#define GET_OP_LIST
#include "dialects/te/Ops.cpp.inc"
      >();
  addOperations<BeginBackwardOp>();
}
