// The rules by which per-tensor scales are chosen.

#ifndef TE_INTERPRETER_SCALING_H
#define TE_INTERPRETER_SCALING_H

#include "dialects/te/Types.h"

namespace mlir::te::interpreter {

/// The largest of zero and the magnitudes of `values`, skipping NaNs.
float computeAmax(ArrayRef<float> values);

/// The scale that takes `amax` to `largest`, or 1 if there is none.
float computeScale(float amax, float largest, float epsilon, bool powerOfTwo);

/// Updates one slot of delayed scaling, whose pending amax is `history[0]`.
void updateSlot(AmaxAlgorithm algorithm, float limit, float &scale, MutableArrayRef<float> history);

} // namespace mlir::te::interpreter

#endif // TE_INTERPRETER_SCALING_H
