// Holds the generated op definitions, which are slow to compile, and little else.

#include "dialects/te/Attention.h"
#include "dialects/te/EntryPoints.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace mlir::te;

#include "dialects/te/Dialect.cpp.inc"

namespace mlir::te {
/// Reads `operandSegmentSizes`. The generic form that an earlier release printed has no entries for
/// the optional operands that an op has gained since.
template <size_t Count>
static LogicalResult convertFromAttribute(std::array<int32_t, Count> &sizes, Attribute attribute,
                                          function_ref<InFlightDiagnostic()> emitError) {
  auto given = dyn_cast<DenseI32ArrayAttr>(attribute);
  size_t known = given ? std::min<size_t>(given.size(), Count) : Count;
  sizes.fill(0);
  return mlir::convertFromAttribute(MutableArrayRef(sizes.data(), known), attribute, emitError);
}
} // namespace mlir::te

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
