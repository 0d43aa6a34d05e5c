#ifndef TE_LIB_PLAN_ARENAALLOCATOR_H
#define TE_LIB_PLAN_ARENAALLOCATOR_H

#include "mlir/Support/LLVM.h"
#include "llvm/ADT/AddressRanges.h"

#include <vector>

namespace mlir::te {

/// First-fit allocation of ranges of bytes, each for a range of an entry's commands.
///
/// A segment tree over the commands holds the bytes that are taken, with neighbouring ranges
/// joined. An allocation thus looks at a few nodes, however many buffers are live beside it.
class ArenaAllocator {
public:
  explicit ArenaAllocator(int64_t commands);

  /// Takes the lowest `bytes` that are free from command `first` to `last`, and returns their
  /// offset.
  int64_t allocate(int64_t bytes, int64_t first, int64_t last);

private:
  /// The bytes that are taken at some of a node's commands, and those that were taken for all.
  struct Node {
    llvm::AddressRanges sometimes, throughout;
  };

  /// Calls `visit` on the largest nodes that lie inside the commands, and on those above them.
  void forEachNode(int64_t first, int64_t last, function_ref<void(Node &, bool isInside)> visit,
                   size_t index = 1);

  /// Node `i` has the children `2 i` and `2 i + 1`, and the second half are the leaves.
  std::vector<Node> nodes;
};

} // namespace mlir::te

#endif // TE_LIB_PLAN_ARENAALLOCATOR_H
