// How values of the te dialect lie in device memory.

#ifndef TE_DIALECTS_TE_STORAGE_H
#define TE_DIALECTS_TE_STORAGE_H

#include "dialects/te/Shape.h"
#include "mlir/IR/Value.h"

namespace mlir::te {

/// FP8 GEMMs need their operands' sizes and pitches to be multiples of this.
constexpr int64_t kQuantizedPadding = 16;

/// One row-major buffer of a value.
struct Storage {
  Type elementType;
  /// As stored, without padding. Columnwise codes have the columns first.
  Shape shape;
  /// Elements from one row to the next. It is fixed by the bounds, whatever the live sizes.
  int64_t pitch;
  /// At the bounds, with padding.
  int64_t bytes;
};

/// A tensor is one dense buffer. A quantized value is two: its codes, then what decodes them.
/// Each row of codes is followed by zeros up to the next multiple of kQuantizedPadding of its live
/// length, and there is room, with unspecified contents, for as round a number of rows.
SmallVector<Storage, 2> getStorage(Type type);

/// Where a value lies inside the first buffer of `source`.
struct View {
  Value source;
  /// In elements.
  int64_t offset;
  int64_t pitch;
};

/// Looks through the te.slice and te.reshape ops that define `value`. In legalized IR they move no
/// data: a reshape's input is dense.
View resolveView(Value value);

int64_t getElementBytes(Type elementType);

} // namespace mlir::te

#endif // TE_DIALECTS_TE_STORAGE_H
