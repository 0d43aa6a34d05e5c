// Writes a DecoderBlock as IR.

#ifndef TE_LIB_IMPORT_BLOCKBUILDER_H
#define TE_LIB_IMPORT_BLOCKBUILDER_H

#include "lib/Import/Block.h"
#include "lib/Import/Cache.h"

namespace mlir::te {

/// What a block takes beside its tokens. Each is null if the block has no use for it.
struct BlockInputs {
  Value positions, offsets, seed;
  std::optional<Cache> cache;
};

/// The logits of a block's router, and the experts that it chose. Both are null without experts.
struct Routing {
  Value logits, experts;
};

struct BlockResults {
  Value y;
  Routing routing;
};

/// `[batch, seq]`.
Shape getTokenShape(Builder &builder, const ImportOptions &options);

Value addOffsets(EntryBuilder &builder, int64_t documents);
Value addSeed(EntryBuilder &builder);

/// A norm of the block's kind over runs of `size` columns, with parameters below `module`.
Value buildNorm(EntryBuilder &builder, const DecoderBlock &block, const Twine &module, Value input,
                int64_t size);

/// The names of its parameters and layers start with `prefix`.
BlockResults buildBlock(EntryBuilder &builder, const DecoderBlock &block, StringRef prefix, Value x,
                        const BlockInputs &inputs);

} // namespace mlir::te

#endif // TE_LIB_IMPORT_BLOCKBUILDER_H
