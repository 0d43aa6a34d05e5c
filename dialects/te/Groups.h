// Groups of rows: their table, and the rows that grouped values are stored in.
//
// The table is a matrix of four 32-bit integers to a row:
//
//   row 0          tiles of groups   all tiles    rows in groups   0
//   row 1 + g      first row         rows         first tile       tiles
//   row 1 + G + t  group, or -1      first row    rows             first row within the group
//
// The tiles of the groups come first, and tile `t` is stored from padded row `t * kGroupTileRows`.
// Then come tiles that cover the rows of no group, and last, tiles of no rows.

#ifndef TE_DIALECTS_TE_GROUPS_H
#define TE_DIALECTS_TE_GROUPS_H

#include "dialects/te/Shape.h"

namespace mlir::te {

constexpr int64_t kGroupTileRows = 128;
constexpr int64_t kGroupTableColumns = 4;

/// The state in which kernels report bad values, and its bits.
constexpr StringLiteral kErrorFlags = "error_flags";
constexpr int32_t kBadGroups = 1, kBadIndices = 2;

/// The rows that hold any groups of this kind, each from a multiple of kGroupTileRows.
int64_t getPaddedRows(GroupsType type);
int64_t getPaddedRows(QuantizedType grouped);

/// The rows of the matrix that a value is stored as: its own, or the padded rows of its groups.
Shape getStoredRowShape(Type type);

/// The type of an amax or a scale: a scalar if `groups` is zero, and otherwise a vector.
RankedTensorType getPerGroupType(MLIRContext *context, int64_t groups);

/// The result type of te.swizzled_scales.
RankedTensorType getSwizzledScalesType(QuantizedType input, GroupsType groups);

} // namespace mlir::te

#endif // TE_DIALECTS_TE_GROUPS_H
