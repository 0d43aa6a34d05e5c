// Where the chunks of a value, one for each rank, lie in its buffers.

#ifndef TE_LIB_PLAN_CHUNKLAYOUT_H
#define TE_LIB_PLAN_CHUNKLAYOUT_H

#include "dialects/te/Storage.h"

namespace mlir::te {

/// Of one buffer, in bytes. A chunk is `lines` runs of `length`.
struct ChunkLayout {
  int64_t lines = 1;
  int64_t length;
  /// From one chunk to the next in the whole. 0 for a scale or amax that they all share.
  int64_t step;
  /// From one line to the next: in the whole, and in a chunk that is a value of its own.
  int64_t wholePitch = 0, ownPitch = 0;
  /// The buffer of such a value, with its padding.
  int64_t ownBytes;
  /// Whether zeros must follow each line of the whole, or of a chunk's own value.
  bool padsWhole = false, padsOwn = false;

  bool isShared() const { return step == 0; }
  /// From the first byte of a chunk in the whole to its last.
  int64_t getReach() const { return (lines - 1) * wholePitch + length; }
  /// Whether a chunk lies in the whole as it would in a buffer of its own.
  bool isContiguous() const { return lines == 1 && !padsWhole && !padsOwn; }
};

/// One for each buffer of getStorage(whole). Swizzled scales must be cut between their tiles.
SmallVector<ChunkLayout, 2> getChunkLayouts(Type whole, int64_t ranks);

} // namespace mlir::te

#endif // TE_LIB_PLAN_CHUNKLAYOUT_H
