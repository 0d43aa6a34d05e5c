#ifndef TE_LIB_TRANSFORMS_QUANTIZE_REFRESHWEIGHTS_H
#define TE_LIB_TRANSFORMS_QUANTIZE_REFRESHWEIGHTS_H

#include "dialects/te/EntryPoints.h"

namespace mlir::te {

/// A declared entry point that updates all the parameters of `preparation`, which is
/// @quantize_weights, then does that function's work on their new values.
void refreshWeightsInUpdates(func::FuncOp preparation);

} // namespace mlir::te

#endif // TE_LIB_TRANSFORMS_QUANTIZE_REFRESHWEIGHTS_H
