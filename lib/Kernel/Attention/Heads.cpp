#include "Heads.h"

#include "dialects/te/Scalar.h"

#include <numeric>

using namespace mlir;
using namespace mlir::te;

PaddedSizes::PaddedSizes(const AttentionShape &shape)
    : key(int64_t(llvm::alignTo(shape.keySize, kBoxColumns))),
      value(int64_t(llvm::alignTo(shape.valueSize, kBoxColumns))) {
  if (!isWide())
    key = value = std::max(key, value);
}

namespace {
/// `[batch, length, heads * size]`, seen as `[batch, length, heads, size]`.
class Heads {
public:
  Heads(ImplicitLocOpBuilder &builder, Value tokens, int64_t count)
      : builder(builder), tokens(tokens), count(count), size(getColumns(tokens.getType()) / count) {
  }

  Value resize(int64_t wanted) const {
    if (wanted == size)
      return tokens;
    if (wanted < size)
      return join(slice(split(), 0, wanted));
    return concat({split(), ZerosOp::create(builder, getType({count, wanted - size}))}, wanted);
  }

  Value repeat(int64_t repeats) const {
    return concat(SmallVector<Value>(repeats, split()), repeats * size);
  }

  /// Of the equal parts of each head.
  Value sumParts(int64_t parts) const {
    Value apart = split();
    auto terms = llvm::map_to_vector(llvm::seq(parts), [&](int64_t part) {
      return slice(apart, part * size / parts, size / parts);
    });
    auto add = [](ArrayRef<Scalar> all) {
      return Scalars{std::accumulate(all.begin() + 1, all.end(), all.front(),
                                     [](Scalar sum, Scalar term) { return sum + term; })};
    };
    return join(createMap(builder, terms.front().getType(), terms, add)[0]);
  }

private:
  RankedTensorType getType(std::initializer_list<int64_t> inner) const {
    Shape shape = getRowShape(tokens.getType());
    for (int64_t each : inner)
      shape.push_back({each});
    return getTensorType(shape, getElementType(tokens.getType()));
  }

  Value split() const { return ReshapeOp::create(builder, getType({count, size}), tokens); }

  Value join(Value apart) const {
    return ReshapeOp::create(builder, getType({count * getColumns(apart.getType())}), apart);
  }

  Value slice(Value apart, int64_t offset, int64_t columns) const {
    return SliceOp::create(builder, getType({count, columns}), apart, /*axis=*/3, offset);
  }

  Value concat(ArrayRef<Value> parts, int64_t columns) const {
    return join(ConcatOp::create(builder, getType({count, columns}), parts, /*axis=*/3));
  }

  ImplicitLocOpBuilder &builder;
  Value tokens;
  int64_t count, size;
};
} // namespace

/// The scale no longer follows from the size of the heads.
template <class Op>
static void fixConfig(Op op, int64_t kvHeads) {
  AttentionConfigAttr old = op.getConfig();
  FloatAttr scale = Builder(op).getF64FloatAttr(old.getScaleFor(AttentionShape(op).keySize));
  op.setConfigAttr(AttentionConfigAttr::get(
      op.getContext(), old.getHeads(), kvHeads, old.getCausal(), old.getBottomRight(),
      old.getWindowLeft(), old.getWindowRight(), scale, old.getDropout()));
}

/// Gives `result` so many columns, and its users what `restore` makes of it.
static void widenResult(ImplicitLocOpBuilder &builder, Value result, int64_t columns,
                        function_ref<Value()> restore) {
  auto uses = llvm::to_vector(llvm::make_pointer_range(result.getUses()));
  Shape shape = getShape(result.getType());
  shape.back().bound = columns;
  result.setType(withShape(result.getType(), shape));
  builder.setInsertionPointAfterValue(result);
  Value restored = restore();
  for (OpOperand *use : uses)
    use->set(restored);
}

template <class Op>
static void pad(Op op) {
  AttentionShape shape(op);
  PaddedSizes sizes(shape);
  if (sizes.key == shape.keySize && sizes.value == shape.valueSize)
    return;
  ImplicitLocOpBuilder builder(op.getLoc(), op);
  int64_t heads = op.getConfig().getHeads(), kvHeads = op.getConfig().getKvHeads();
  fixConfig(op, kvHeads);
  auto fill = [&](OpOperand &operand, int64_t count, int64_t size) {
    operand.set(Heads(builder, operand.get(), count).resize(size));
  };
  auto cut = [&](Value result, int64_t count, int64_t size) {
    int64_t wanted = getColumns(result.getType()) / count;
    widenResult(builder, result, count * size,
                [&] { return Heads(builder, result, count).resize(wanted); });
  };
  fill(op.getQueryMutable(), heads, sizes.key);
  fill(op.getKeyMutable(), kvHeads, sizes.key);
  fill(op.getValueMutable(), kvHeads, sizes.value);
  if constexpr (std::is_same_v<Op, AttentionOp>) {
    cut(op.getOutput(), heads, sizes.value);
  } else {
    fill(op.getGradMutable(), heads, sizes.value);
    fill(op.getOutputMutable(), heads, sizes.value);
    cut(op.getQueryGrad(), heads, sizes.key);
    cut(op.getKeyGrad(), kvHeads, sizes.key);
    cut(op.getValueGrad(), kvHeads, sizes.value);
  }
}

void te::padHeads(AttentionOp op) { pad(op); }
void te::padHeads(AttentionGradOp op) { pad(op); }

void te::repeatKvHeads(AttentionGradOp op, int64_t repeats) {
  if (repeats == 1)
    return;
  ImplicitLocOpBuilder builder(op.getLoc(), op);
  int64_t kvHeads = op.getConfig().getKvHeads();
  fixConfig(op, repeats * kvHeads);
  for (OpOperand *operand : {&op.getKeyMutable(), &op.getValueMutable()})
    operand->set(Heads(builder, operand->get(), kvHeads).repeat(repeats));
  for (Value gradient : std::array<Value, 2>{op.getKeyGrad(), op.getValueGrad()})
    widenResult(builder, gradient, repeats * getColumns(gradient.getType()),
                [&] { return Heads(builder, gradient, kvHeads).sumParts(repeats); });
}
