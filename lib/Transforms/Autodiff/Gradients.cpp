#include "Gradients.h"

using namespace mlir;
using namespace mlir::te;

/// Composites need a fixed number of columns, and primitives do not.
template <class Op, class... Operands>
static Value createElementwise(ImplicitLocOpBuilder &builder, Type type, Operands... operands) {
  auto op = Op::create(builder, type, operands...);
  if (Shape shape = getShape(type); shape.empty() || shape.back().isFixed())
    return op;
  Value result = decompose(builder, op).front();
  op.erase();
  return result;
}

Value te::createConversion(ImplicitLocOpBuilder &builder, Value value, Type element) {
  Type type = withElementType(value.getType(), element);
  return type == value.getType() ? value : createElementwise<ConvertOp>(builder, type, value);
}

Value te::createZeros(ImplicitLocOpBuilder &builder, Type type) {
  return createElementwise<ZerosOp>(builder, type);
}

void Gradients::add(Value value, Value gradient) {
  assert(value.getType() == gradient.getType());
  wholes[value].push_back(gradient);
}

void Gradients::addPart(SliceOp slice, Value gradient) {
  Part part{slice.getAxis(), slice.getOffsetAttr().getInt(), gradient};
  SmallVector<Part> &sorted = parts[slice.getInput()];
  auto isBefore = [](const Part &a, const Part &b) { return a.offset < b.offset; };
  sorted.insert(llvm::upper_bound(sorted, part, isBefore), part);
}

/// Joins as many of the sorted `parts` as lie side by side into a tensor of `type`, with zeros in
/// the gaps, and leaves the others.
Value Gradients::takeDisjoint(ImplicitLocOpBuilder &builder, Type type, SmallVector<Part> &parts) {
  uint64_t axis = parts.front().axis;
  SmallVector<Value> pieces;
  int64_t filled = 0;
  auto fillUpTo = [&](int64_t offset) {
    if (offset == filled)
      return;
    Shape gap = getShape(type);
    gap[axis].bound = offset - filled;
    pieces.push_back(ZerosOp::create(builder, getTensorType(gap, getElementType(type))));
  };
  SmallVector<Part> others;
  for (const Part &part : parts) {
    if (part.axis != axis || part.offset < filled) {
      others.push_back(part);
      continue;
    }
    fillUpTo(part.offset);
    pieces.push_back(part.gradient);
    filled = part.offset + getShape(part.gradient.getType())[axis].bound;
  }
  fillUpTo(getShape(type)[axis].bound);
  parts = std::move(others);
  return builder.createOrFold<ConcatOp>(type, pieces, axis);
}

Value Gradients::sum(ImplicitLocOpBuilder &builder, Value value) {
  SmallVector<Value> terms = wholes.lookup(value);
  SmallVector<Part> remaining = parts.lookup(value);
  while (!remaining.empty())
    terms.push_back(takeDisjoint(builder, value.getType(), remaining));

  if (terms.empty())
    return nullptr;

  // A long sum stalls in 16 bits: 400 ones give 256. The three terms of a query, a key and a value
  // lose next to nothing, and their partial sums go through memory.
  constexpr size_t kMostNarrowTerms = 3;
  Type type = value.getType();
  Type partial =
      terms.size() > kMostNarrowTerms ? withElementType(type, builder.getF32Type()) : type;
  Value total = terms.front();
  for (size_t next : llvm::seq<size_t>(1, terms.size()))
    total = createElementwise<AddOp>(builder, next + 1 < terms.size() ? partial : type, total,
                                     terms[next]);
  return total;
}
