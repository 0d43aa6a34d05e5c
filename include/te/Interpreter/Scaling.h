// The rules by which scales are chosen.

#ifndef TE_INTERPRETER_SCALING_H
#define TE_INTERPRETER_SCALING_H

#include "dialects/te/Types.h"

#include <limits>

namespace mlir::te::interpreter {

/// The largest of zero and the magnitudes of `values`, skipping NaNs.
float computeAmax(ArrayRef<float> values);

/// The scale that takes `amax` to `largest`, or 1 if there is none. One that overflows is `cap`.
float computeScale(float amax, float largest, float epsilon, bool powerOfTwo,
                   float cap = std::numeric_limits<float>::max());

/// Whether a slot of delayed scaling has neither learnt a scale nor been given one.
bool isCold(float scale, ArrayRef<float> history);

/// Updates one slot of delayed scaling, whose pending amax is `history[0]`.
void updateSlot(AmaxAlgorithm algorithm, float limit, float &scale, MutableArrayRef<float> history,
                bool finiteOnly = false);

} // namespace mlir::te::interpreter

#endif // TE_INTERPRETER_SCALING_H
