#include "Layout.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::shard;

Layout Layout::withParts(ArrayRef<int64_t> newParts) const {
  Layout changed = *this;
  changed.parts.assign(newParts.begin(), newParts.end());
  return changed;
}

Layout Layout::inOrder() const {
  Layout ordered = *this;
  ordered.gatheredAxis.reset();
  return ordered;
}

Shape Layout::getLocalShape(ArrayRef<Dim> whole, int64_t ranks) const {
  if (isDispatched())
    return {Dim{ranks}, Dim{capacity}, whole.back()};
  Shape shape(whole);
  if (isSplit())
    shape[axis].bound /= ranks;
  if (gatheredAxis) {
    shape.front().bound *= ranks;
    shape[*gatheredAxis].bound /= ranks;
  }
  return shape;
}

std::string Layout::describe() const {
  switch (kind) {
  case Kind::Whole:
    return "whole";
  case Kind::Dispatched:
    return "with the ranks of its experts";
  case Kind::Own:
    return "each rank's own";
  case Kind::Split:
    break;
  }
  std::string text = llvm::formatv("split along dimension {0}", axis);
  if (parts.size() > 1)
    text += llvm::formatv(" in the parts [{0}]", llvm::make_range(parts.begin(), parts.end()));
  return sorted ? text + " and sorted on each rank" : text;
}

std::optional<SmallVector<int64_t>> shard::takeParts(ArrayRef<int64_t> parts, int64_t offset,
                                                     int64_t length) {
  SmallVector<int64_t> taken;
  int64_t begin = 0;
  for (int64_t part : parts) {
    if (begin >= offset && begin + part <= offset + length)
      taken.push_back(part);
    begin += part;
  }
  return llvm::sum_of(taken) == length ? std::optional(taken) : std::nullopt;
}

SmallVector<int64_t> shard::repeatParts(ArrayRef<int64_t> parts, int64_t count) {
  SmallVector<int64_t> repeated;
  while (count-- > 0)
    llvm::append_range(repeated, parts);
  return repeated;
}

std::optional<SmallVector<int64_t>> shard::findRepeated(ArrayRef<int64_t> parts, int64_t count) {
  ArrayRef<int64_t> first = parts.take_front(parts.size() / count);
  if (ArrayRef<int64_t>(repeatParts(first, count)) != parts)
    return std::nullopt;
  return llvm::to_vector(first);
}

std::optional<Layout> shard::reshapeSplit(const Layout &layout, ArrayRef<Dim> from,
                                          ArrayRef<Dim> to, int64_t ranks) {
  // In memory, a split is a pattern of runs that repeats for each index of the axes before it.
  int64_t stride = getMaxElements(from.drop_front(layout.axis + 1));
  int64_t period = getMaxElements(from.drop_front(layout.axis));
  for (int64_t axis : llvm::seq<int64_t>(std::ssize(to))) {
    int64_t newStride = getMaxElements(to.drop_front(axis + 1));
    int64_t newPeriod = getMaxElements(to.drop_front(axis));
    SmallVector<int64_t> parts;
    for (int64_t part : layout.parts)
      if (part * stride % (newStride * ranks) == 0)
        parts.push_back(part * stride / newStride);
    if (parts.size() != layout.parts.size())
      continue;
    if (newPeriod % period == 0)
      return Layout::split(axis, repeatParts(parts, newPeriod / period));
    if (auto first = findRepeated(parts, std::max<int64_t>(period / newPeriod, 1));
        first && period % newPeriod == 0)
      return Layout::split(axis, *first);
  }
  return std::nullopt;
}
