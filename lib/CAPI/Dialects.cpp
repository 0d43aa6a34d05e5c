#include "lib/CAPI/Dialects.h"

#include "mlir/CAPI/Diagnostics.h"
#include "mlir/CAPI/IR.h"
#include "mlir/CAPI/Support.h"
#include "te/Driver/Compiler.h"
#include "te/Driver/Registration.h"
#include "te/Support/Remarks.h"

using namespace mlir;
using namespace mlir::te;

MlirContext teContextCreate() { return wrap(createContext().release()); }

void teRegisterAllPasses() { te::registerAllPasses(); }

MlirStringRef teDiagnosticGetRemarkKind(MlirDiagnostic diagnostic) {
  bool isRemark = unwrap(diagnostic).getSeverity() == DiagnosticSeverity::Remark;
  return wrap(isRemark ? stringifyRemarkKind(getRemarkKind(unwrap(diagnostic))) : "");
}

bool teAttributeIsADims(MlirAttribute attribute) { return isa<DimsAttr>(unwrap(attribute)); }

intptr_t teDimsAttrGetNumDims(MlirAttribute attribute) {
  return std::ssize(cast<DimsAttr>(unwrap(attribute)).getNames());
}

MlirStringRef teDimsAttrGetName(MlirAttribute attribute, intptr_t index) {
  return wrap(cast<DimsAttr>(unwrap(attribute)).getNames()[index].getValue());
}

int64_t teDimsAttrGetBound(MlirAttribute attribute, intptr_t index) {
  return cast<DimsAttr>(unwrap(attribute)).getBounds()[index];
}

bool teAttributeIsARecipe(MlirAttribute attribute) { return isa<RecipeAttr>(unwrap(attribute)); }

MlirStringRef teRecipeAttrGetKind(MlirAttribute attribute) {
  return wrap(stringifyEnum(cast<RecipeAttr>(unwrap(attribute)).getKind()));
}

bool teAttributeIsAAttention(MlirAttribute attribute) {
  return isa<AttentionConfigAttr>(unwrap(attribute));
}

static QuantizedType unwrapQuantized(MlirType type) { return cast<QuantizedType>(unwrap(type)); }

bool teTypeIsAQuantized(MlirType type) { return isa<QuantizedType>(unwrap(type)); }

MlirType teQuantizedTypeGetCodes(MlirType type) { return wrap(unwrapQuantized(type).getCodes()); }

MlirStringRef teQuantizedTypeGetDirection(MlirType type) {
  return wrap(stringifyEnum(unwrapQuantized(type).getDirection()));
}

intptr_t teQuantizedTypeGetBlockRank(MlirType type) {
  return std::ssize(unwrapQuantized(type).getBlock());
}

int64_t teQuantizedTypeGetBlockSize(MlirType type, intptr_t index) {
  return unwrapQuantized(type).getBlock()[index];
}

MlirType teQuantizedTypeGetScaleType(MlirType type) {
  return wrap(unwrapQuantized(type).getScaleType());
}
