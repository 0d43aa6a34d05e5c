// The derivative of each op that the body of a te.map may hold.

#ifndef TE_LIB_TRANSFORMS_AUTODIFF_SCALARDERIVATIVES_H
#define TE_LIB_TRANSFORMS_AUTODIFF_SCALARDERIVATIVES_H

#include "dialects/te/Scalar.h"

namespace mlir::te {

/// What `grad`, the gradient of the result of `op`, adds to that of each operand: null for one that
/// is no float. The new ops are appended to the body, and may be left unused.
Scalars differentiateScalarOp(Operation *op, Scalar grad);

} // namespace mlir::te

#endif // TE_LIB_TRANSFORMS_AUTODIFF_SCALARDERIVATIVES_H
