// What a language model's loss needs beside te.linear_cross_entropy, in primitives. `presence` is
// as in TokenPlaces.

#ifndef TE_LIB_IMPORT_LOSSES_H
#define TE_LIB_IMPORT_LOSSES_H

#include "lib/Import/BlockBuilder.h"

namespace mlir::te {

/// `labels`, with the ignored one in the rows of padding.
Value ignorePadding(EntryBuilder &builder, Value labels, Value presence);

/// The number of experts times the sum, over the experts, of how often a token chooses one and of
/// its mean probability. Both means are over the tokens of all `routings` together, without
/// padding. It is an FP32 scalar.
Value buildBalancingLoss(EntryBuilder &builder, ArrayRef<Routing> routings, Value presence);

} // namespace mlir::te

#endif // TE_LIB_IMPORT_LOSSES_H
