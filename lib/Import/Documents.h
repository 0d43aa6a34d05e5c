// What the offsets of packed documents say of each token.

#ifndef TE_LIB_IMPORT_DOCUMENTS_H
#define TE_LIB_IMPORT_DOCUMENTS_H

#include "lib/Import/EntryBuilder.h"

namespace mlir::te {

/// Rows are counted in FP32, since te.reduce takes no integers.
constexpr int64_t kMaxPackedTokens = 1 << 24;

struct TokenPlaces {
  /// I32 `[batch, seq]`, from 0 in each document, and 0 for padding.
  Value positions;
  /// FP32 `[batch, seq, 1]`: 1 in a document, and 0 for the padding after the last. It is null if
  /// there is no padding.
  Value presence;
};

/// Without `offsets`, each sequence of `tokens` is a document.
TokenPlaces placeTokens(EntryBuilder &builder, Value tokens, Value offsets);

} // namespace mlir::te

#endif // TE_LIB_IMPORT_DOCUMENTS_H
