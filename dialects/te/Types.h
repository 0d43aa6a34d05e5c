// The te dialect with its attributes and types.

#ifndef TE_DIALECTS_TE_TYPES_H
#define TE_DIALECTS_TE_TYPES_H

#include "mlir/IR/BuiltinAttributes.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpImplementation.h"

#include <cmath>

#include "dialects/te/Dialect.h.inc"
#include "dialects/te/Enums.h.inc"

#define GET_ATTRDEF_CLASSES
#include "dialects/te/Attributes.h.inc"

#define GET_TYPEDEF_CLASSES
#include "dialects/te/Types.h.inc"

namespace mlir::te {

/// The Hadamard transform mixes runs of this many rows, after negating row `i` of each run if bit
/// `i` of the signs is set.
constexpr int64_t kHadamardRows = 16;
constexpr uint32_t kHadamardSigns = 0xD7E8;

/// What the `counts` of a cast hold, in order.
enum class Count : uint8_t { Clipped, Flushed, NonFinite };
constexpr int64_t kNumCounts = 3;

bool isGated(Activation kind);

/// The given parameters of an activation, or else its defaults.
SmallVector<float> getActivationParameters(Activation kind, std::optional<ArrayRef<float>> given);

/// The largest finite value of a floating-point type.
float getLargestValue(Type format);

} // namespace mlir::te

#endif // TE_DIALECTS_TE_TYPES_H
