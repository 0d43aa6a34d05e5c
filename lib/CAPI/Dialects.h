/* What MLIR's own C API lacks for the project's dialects. The Python bindings are built on it; it
 * is not installed, since it is of use only with the MLIR that the project was linked to.
 */

#ifndef TE_LIB_CAPI_DIALECTS_H
#define TE_LIB_CAPI_DIALECTS_H

#include "mlir-c/Diagnostics.h"
#include "mlir-c/IR.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A single-threaded context with the project's dialects loaded. */
MlirContext teContextCreate(void);

/* Makes every pass and pipeline available by name. */
void teRegisterAllPasses(void);

/* As in the report. Empty unless `diagnostic` is a remark. */
MlirStringRef teDiagnosticGetRemarkKind(MlirDiagnostic diagnostic);

bool teAttributeIsADims(MlirAttribute attribute);
intptr_t teDimsAttrGetNumDims(MlirAttribute attribute);
MlirStringRef teDimsAttrGetName(MlirAttribute attribute, intptr_t index);
int64_t teDimsAttrGetBound(MlirAttribute attribute, intptr_t index);

bool teAttributeIsARecipe(MlirAttribute attribute);
MlirStringRef teRecipeAttrGetKind(MlirAttribute attribute);

bool teAttributeIsAAttention(MlirAttribute attribute);

bool teTypeIsAQuantized(MlirType type);
MlirType teQuantizedTypeGetCodes(MlirType type);
MlirStringRef teQuantizedTypeGetDirection(MlirType type);
/* 0 for a tensor with one scale, else 2. */
intptr_t teQuantizedTypeGetBlockRank(MlirType type);
int64_t teQuantizedTypeGetBlockSize(MlirType type, intptr_t index);
MlirType teQuantizedTypeGetScaleType(MlirType type);

#ifdef __cplusplus
}
#endif

#endif /* TE_LIB_CAPI_DIALECTS_H */
