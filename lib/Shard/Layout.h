// How a value lies over the ranks of one group. All sizes here are those of the whole value.

#ifndef TE_LIB_SHARD_LAYOUT_H
#define TE_LIB_SHARD_LAYOUT_H

#include "dialects/te/Shape.h"

namespace mlir::te::shard {

struct Layout {
  enum class Kind : uint8_t {
    /// Every rank has all of it.
    Whole,
    /// `axis` consists of `parts`, and each rank has an equal range of each.
    Split,
    /// Its rows are those that were sent to this rank's experts.
    Dispatched,
    /// It has its whole shape, and tells of this rank's rows alone.
    Own,
  };

  static Layout split(int64_t axis, ArrayRef<int64_t> parts) {
    return {.kind = Kind::Split, .axis = axis, .parts = llvm::to_vector(parts)};
  }

  bool isWhole() const { return kind == Kind::Whole; }
  bool isSplit() const { return kind == Kind::Split; }
  bool isDispatched() const { return kind == Kind::Dispatched; }
  bool cutsColumnsOf(ArrayRef<Dim> shape) const {
    return isSplit() && axis == std::ssize(shape) - 1;
  }

  Layout withAxis(int64_t newAxis) const { return split(newAxis, parts); }
  Layout withParts(ArrayRef<int64_t> newParts) const;
  Layout inOrder() const;

  Shape getLocalShape(ArrayRef<Dim> whole, int64_t ranks) const;

  /// Completes "the value is ...".
  std::string describe() const;

  bool operator==(const Layout &) const = default;

  Kind kind = Kind::Whole;
  int64_t axis = 0;
  SmallVector<int64_t> parts;
  /// The rows were gathered along this axis, and still lie rank by rank: the first dimension is so
  /// many times longer, and this one shorter. Ops that treat all rows alike need no other order.
  std::optional<int64_t> gatheredAxis;
  /// Each rank has sorted its own rows by expert.
  bool sorted = false;
  /// If dispatched, the rows from each rank that there is room for.
  int64_t capacity = 0;
};

/// The parts that make up a range of a split axis. Nothing if the range cuts one.
std::optional<SmallVector<int64_t>> takeParts(ArrayRef<int64_t> parts, int64_t offset,
                                              int64_t length);

/// The split of `to` that gives each rank the elements that `layout` gives it of `from`, if any.
std::optional<Layout> reshapeSplit(const Layout &layout, ArrayRef<Dim> from, ArrayRef<Dim> to,
                                   int64_t ranks);

SmallVector<int64_t> repeatParts(ArrayRef<int64_t> parts, int64_t count);

/// The parts of which `parts` are `count` repeats, if they are.
std::optional<SmallVector<int64_t>> findRepeated(ArrayRef<int64_t> parts, int64_t count);

} // namespace mlir::te::shard

#endif // TE_LIB_SHARD_LAYOUT_H
