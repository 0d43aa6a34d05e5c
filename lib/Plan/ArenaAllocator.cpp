#include "ArenaAllocator.h"

#include <bit>

using namespace mlir;
using namespace mlir::te;
using llvm::AddressRange, llvm::AddressRanges;

/// The lowest offset from `offset` on at which `bytes` are not in `taken`.
static uint64_t findGap(const AddressRanges &taken, uint64_t offset, uint64_t bytes) {
  for (const AddressRange *next =
           llvm::partition_point(taken, [&](AddressRange range) { return range.end() <= offset; });
       next != taken.end() && next->start() < offset + bytes; ++next)
    offset = next->end();
  return offset;
}

ArenaAllocator::ArenaAllocator(int64_t commands) : nodes(2 * std::bit_ceil(size_t(commands))) {}

void ArenaAllocator::forEachNode(int64_t first, int64_t last,
                                 function_ref<void(Node &, bool)> visit, size_t index) {
  size_t leaves = nodes.size() / 2, width = leaves / std::bit_floor(index);
  auto begin = int64_t(index * width - leaves), end = begin + int64_t(width);
  if (last < begin || end <= first)
    return;
  bool isInside = first <= begin && end - 1 <= last;
  visit(nodes[index], isInside);
  if (!isInside)
    for (size_t child : {2 * index, 2 * index + 1})
      forEachNode(first, last, visit, child);
}

int64_t ArenaAllocator::allocate(int64_t bytes, int64_t first, int64_t last) {
  SmallVector<const AddressRanges *, 64> taken;
  forEachNode(first, last, [&](Node &node, bool isInside) {
    taken.push_back(isInside ? &node.sometimes : &node.throughout);
  });
  uint64_t offset = 0;
  for (std::optional<uint64_t> tried; tried != offset;) {
    tried = offset;
    for (const AddressRanges *ranges : taken)
      offset = findGap(*ranges, offset, bytes);
  }

  AddressRange range(offset, offset + bytes);
  forEachNode(first, last, [&](Node &node, bool isInside) {
    node.sometimes.insert(range);
    if (isInside)
      node.throughout.insert(range);
  });
  return int64_t(offset);
}
