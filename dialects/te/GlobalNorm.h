#ifndef TE_DIALECTS_TE_GLOBALNORM_H
#define TE_DIALECTS_TE_GLOBALNORM_H

#include "dialects/te/Ops.h"

namespace mlir::te {

/// The Euclidean norm of all the elements of `tensors`, as an FP32 scalar. The squares of each
/// tensor are summed right after the op that computes it, so that the two can share a kernel.
Value buildGlobalNorm(ImplicitLocOpBuilder &builder, ArrayRef<Value> tensors);

} // namespace mlir::te

#endif // TE_DIALECTS_TE_GLOBALNORM_H
