// Reverse mode over a body of scalar ops, such as that of a te.map.

#ifndef TE_LIB_TRANSFORMS_AUTODIFF_SCALARBODIES_H
#define TE_LIB_TRANSFORMS_AUTODIFF_SCALARBODIES_H

#include "dialects/te/Scalar.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::te {

/// The floats of `body` that depend on the arguments `sources`.
DenseSet<Value> findVaried(Block &body, ValueRange sources);

/// Repeats `body` on `inputs`, as `copies` then records, in the body that those and `grads` belong
/// to. Then it goes through it backwards. Gives the gradient of each argument, or null.
Scalars differentiateBody(Block &body, ValueRange sources, ArrayRef<Scalar> inputs,
                          ArrayRef<Scalar> grads, IRMapping &copies);

/// Gives the empty `target` a body that yields what `body` does, and its derivative by each of the
/// arguments `sources`.
void addDerivatives(Block &body, ArrayRef<Value> sources, Region &target);

} // namespace mlir::te

#endif // TE_LIB_TRANSFORMS_AUTODIFF_SCALARBODIES_H
