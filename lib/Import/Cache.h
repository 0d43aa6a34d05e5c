// The keys and values that an imported program keeps from one call to the next.

#ifndef TE_LIB_IMPORT_CACHE_H
#define TE_LIB_IMPORT_CACHE_H

#include "lib/Import/EntryBuilder.h"

namespace mlir::te {

/// What all blocks share of it.
struct Cache {
  /// Adds the input `lengths` and the state `cache.lengths`.
  static Cache add(EntryBuilder &builder, ArrayRef<Dim> tokens, int64_t capacity);

  /// Adds the state `name`, and gives it with `rows` appended.
  Value append(EntryBuilder &builder, const Twine &name, Value rows) const;

  int64_t capacity;
  /// I32 `[batch]`: each sequence's tokens before this call, in it, and after it.
  Value starts, counts, ends;
  /// I32 `[batch, seq]`, and 0 for padding.
  Value positions;
};

} // namespace mlir::te

#endif // TE_LIB_IMPORT_CACHE_H
