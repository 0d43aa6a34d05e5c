// The losses of a language model, in primitives. Each is an FP32 scalar. `presence` is as in
// TokenPlaces, and padding counts towards neither loss.

#ifndef TE_LIB_IMPORT_LOSSES_H
#define TE_LIB_IMPORT_LOSSES_H

#include "lib/Import/BlockBuilder.h"

namespace mlir::te {

/// The mean cross-entropy over the tokens whose label is not ignored, or 0 if there are none. A
/// label outside the vocabulary makes the loss and its gradient NaN.
Value buildCrossEntropy(EntryBuilder &builder, Value logits, Value labels, Value presence);

/// The number of experts times the sum, over the experts, of how often a token chooses one and of
/// its mean probability. Both means are over the tokens of all `routings` together.
Value buildBalancingLoss(EntryBuilder &builder, ArrayRef<Routing> routings, Value presence);

} // namespace mlir::te

#endif // TE_LIB_IMPORT_LOSSES_H
