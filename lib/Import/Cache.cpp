#include "lib/Import/Cache.h"

using namespace mlir;
using namespace mlir::te;

Cache Cache::add(EntryBuilder &builder, ArrayRef<Dim> tokens, int64_t capacity) {
  constexpr StringLiteral kState = "cache.lengths";
  Type i32 = builder.getI32Type(), perSequence = getTensorType(tokens.front(), i32);
  Value counts = builder.addArgument("lengths", Role::Input, perSequence);
  Value starts = builder.addArgument(kState, Role::State, perSequence);
  return builder.labelled("cache", [&] {
    Value positions = TokenPositionsOp::create(builder, getTensorType(tokens, i32), starts, counts);
    auto add = [](Scalar start, Scalar count) { return apply(ScalarKind::AddI, {start, count}); };
    Value column = map(builder, getTensorType({tokens.front(), Dim{1}}, i32), add,
                       asPerRow(builder, starts), asPerRow(builder, counts))[0];
    Value ends = ReshapeOp::create(builder, perSequence, column);
    builder.addResult(kState, Role::State, ends);
    return Cache{capacity, starts, counts, ends, positions};
  });
}

Value Cache::append(EntryBuilder &builder, const Twine &name, Value rows) const {
  Shape shape = getShape(rows.getType());
  shape[1] = Dim{capacity};
  Value before = builder.addArgument(name, Role::State, withShape(rows.getType(), shape));
  Value after = AppendRowsOp::create(builder, builder.locate(name), before.getType(),
                                     /*new_errors=*/Type(), before, rows, starts, counts,
                                     /*errors=*/Value())
                    .getNewCache();
  builder.addResult(name, Role::State, after);
  return after;
}
