// How values of the te dialect lie in device memory.

#ifndef TE_DIALECTS_TE_STORAGE_H
#define TE_DIALECTS_TE_STORAGE_H

#include "dialects/te/Groups.h"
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

/// The buffers of a quantized value, by their index in getStorage.
enum QuantizedPart : uint8_t { kCodesPart, kScalesPart, kAmaxPart };

/// A tensor is one dense buffer. A quantized value is its codes, its scales and, for 4-bit codes,
/// its FP32 amax. Each row of codes is followed by zeros up to the next multiple of getRowPadding
/// of its live length, and there is room, with unspecified contents, for a multiple of
/// kQuantizedPadding rows. 4-bit codes lie two to a byte, the first in the low half. Block scales
/// are a vector, long enough for the bounds, that getScaleLayout arranges.
///
/// A grouped value is stored as a matrix of getPaddedRows rows, with a single scale or amax for
/// each group. If it is columnwise, zeros follow each group to the end of its last tile. Its other
/// padding is unspecified.
SmallVector<Storage, 2> getStorage(Type type);

/// The number of codes in 16 bytes.
int64_t getRowPadding(QuantizedType type);

/// Swizzled scales come in tiles of this many lines by this many blocks along each line.
constexpr int64_t kSwizzleLines = 128, kSwizzleBlocks = 4;

/// Where the block scales of a value lie. Unlike a pitch it follows the live sizes, since cuBLASLt
/// derives it from them. Padding is zero when swizzled, and otherwise unspecified.
struct ScaleLayout {
  /// The elements of the tensor that one entry serves. A 16x16 block has one for each line.
  int64_t rows, columns;
  bool swizzled;
  bool columnwise;
  /// Each group's scales are swizzled as those of a tensor of its own, and start where its first
  /// padded row would have them unswizzled. `tiles` and `locate` then do not apply.
  bool perGroup;
  /// Unless swizzled, the entry of (r, c) is at r / rows * rowStride + c / columns * columnStride.
  AffineExpr rowStride, columnStride;
  /// If swizzled, the number of tiles along the direction.
  AffineExpr tiles;
  /// The number of entries, with padding.
  AffineExpr size;

  /// The index of the entry of an element, in a layout for a known number of rows.
  int64_t locate(int64_t row, int64_t column) const;
};

/// For a grouped value, in terms of its padded rows, whatever the live ones.
ScaleLayout getScaleLayout(QuantizedType type, const ProgramDims &dims);
ScaleLayout getScaleLayout(QuantizedType type, int64_t liveRows);

/// Where a value lies inside the first buffer of `source`.
struct View {
  Value source;
  /// In elements.
  int64_t offset;
  int64_t pitch;
};

bool isView(Operation *op);

/// Looks through the te.slice and te.reshape ops that define `value`. In legalized IR they move no
/// data: a reshape's input is dense.
View resolveView(Value value);

/// For types of at least a byte, and for `i1`, which is a byte that is false if it is zero.
int64_t getElementBytes(Type elementType);

/// The bytes that `count` consecutive elements of any type take.
int64_t getPackedBytes(Type elementType, int64_t count);

} // namespace mlir::te

#endif // TE_DIALECTS_TE_STORAGE_H
