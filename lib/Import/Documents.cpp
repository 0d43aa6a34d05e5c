#include "lib/Import/Documents.h"

#include "llvm/ADT/bit.h"

using namespace mlir;
using namespace mlir::te;

/// The offsets as a vector of floats whose length is their bound, with zeros after the live ones.
/// Only a fixed size can be the columns of a map.
static Value padOffsets(EntryBuilder &builder, Value offsets) {
  Type f32 = builder.getF32Type();
  Value column = asPerRow(builder, offsets);
  int64_t bound = getMaxRows(column.getType());
  Value ends = map(builder, withElementType(column.getType(), f32), toFloat, column)[0];
  Value table = ScatterAddRowsOp::create(builder, RankedTensorType::get({bound, 1}, f32),
                                         asPerRow(builder, ends),
                                         IotaOp::create(builder, column.getType(), 0), bound);
  return ReshapeOp::create(builder, RankedTensorType::get({bound}, f32), table);
}

/// The row of each token in the whole batch, as FP32 `[batch, seq, 1]`.
static Value countRows(EntryBuilder &builder, Value tokens) {
  Type f32 = builder.getF32Type();
  Shape shape = getShape(tokens.getType());
  Value ones = ConstantOp::create(builder, getTensorType({shape[1], Dim{1}}, f32),
                                  builder.getF32FloatAttr(1));
  Value liveSeq = ReduceOp::create(builder, RankedTensorType::get({}, f32), Reduction::Sum, ones,
                                   ReductionScope::Scalar, /*width=*/nullptr);
  shape.push_back({1});
  Type indices = getTensorType(shape, builder.getI32Type());
  Value sequences = IotaOp::create(builder, indices, 0);
  Value places = IotaOp::create(builder, indices, 1);
  auto count = [](Scalar sequence, Scalar place, Scalar length) {
    Scalar start = toFloat(sequence) * length;
    return start + toFloat(place);
  };
  return map(builder, getTensorType(shape, f32), count, sequences, places, liveSeq)[0];
}

/// A whole number below `limit` as an integer. A body has no op for that, so it goes bit by bit.
static Scalar toInteger(Scalar number, int64_t limit) {
  Scalar integer = getIntegerBeside(number, 0);
  for (auto bit = int32_t(llvm::bit_floor(uint64_t(limit - 1))); bit > 0; bit /= 2) {
    Scalar larger = apply(ScalarKind::AddI, {integer, getIntegerBeside(number, bit)});
    integer = select(isGreater(toFloat(larger), number), integer, larger);
  }
  return integer;
}

static TokenPlaces placeInDocuments(EntryBuilder &builder, Value tokens, Value offsets) {
  Value ends = padOffsets(builder, offsets), rows = countRows(builder, tokens);
  Type perRow = rows.getType();
  Type wide = withColumns(rows, getColumns(ends.getType()), builder.getF32Type());
  auto compare = [](Scalar row, Scalar end) {
    Scalar isOpen = isGreater(end, row);
    return Scalars{select(isOpen, 0.0f, end), select(isOpen, 1.0f, 0.0f)};
  };
  ValueRange compared = map(builder, {wide, wide}, compare, rows, ends);
  auto findLargest = [&](Value values) -> Value {
    return ReduceOp::create(builder, perRow, Reduction::Max, values, ReductionScope::PerRow,
                            /*width=*/nullptr);
  };
  // A token's document starts where the last one before it ends.
  Value starts = findLargest(compared[0]), presence = findLargest(compared[1]);
  auto place = [&](Scalar row, Scalar start, Scalar isPresent) {
    return toInteger((row - start) * isPresent, getMaxRows(perRow));
  };
  Value positions =
      map(builder, withElementType(perRow, builder.getI32Type()), place, rows, starts, presence)[0];
  return {ReshapeOp::create(builder, tokens.getType(), positions), presence};
}

TokenPlaces te::placeTokens(EntryBuilder &builder, Value tokens, Value offsets) {
  return builder.labelled("positions", [&]() -> TokenPlaces {
    if (offsets)
      return placeInDocuments(builder, tokens, offsets);
    Shape shape = getShape(tokens.getType());
    shape.push_back({1});
    Value places = IotaOp::create(builder, withShape(tokens.getType(), shape), 1);
    return {ReshapeOp::create(builder, tokens.getType(), places)};
  });
}
