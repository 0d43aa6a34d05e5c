// What DimensionMappingOpInterface says of an op. The answers depend on its types, so they are
// taken before sharding changes those.

#ifndef TE_LIB_SHARD_OPMAPPING_H
#define TE_LIB_SHARD_OPMAPPING_H

#include "dialects/te/Ops.h"

namespace mlir::te::shard {

/// How one operand or result lines up with the matrix that its op goes over.
struct ValueMapping {
  bool hasRows() const { return kind == Mapping::Full || kind == Mapping::PerRow; }

  Mapping kind;
  /// Its columns, if they are split when those of the matrix are. Otherwise 0.
  int64_t columns = 0;
  /// How many neighbouring columns of the matrix a rank must hold for it: a segment, or a period.
  int64_t unit = 1;
};

struct OpMapping {
  /// Nothing unless the mapping says all that sharding must know: the op is a te.reduce, or makes
  /// its results element by element, of tensors that line up with them and perhaps of a seed.
  static std::optional<OpMapping> of(Operation *op);

  int64_t getColumns() const { return domain.back().bound; }

  Shape domain;
  SmallVector<ValueMapping> operands, results;
  /// How many neighbouring columns the op itself needs on one rank.
  int64_t segment = 1;
  /// Whether it needs the rows in their own order, and not as a gather leaves them.
  bool needsOrder = false;
};

} // namespace mlir::te::shard

#endif // TE_LIB_SHARD_OPMAPPING_H
