// The decompositions of the composites that take a few lines each.

#include "Matrices.h"
#include "dialects/te/Scalar.h"

using namespace mlir;
using namespace mlir::te;

using Values = SmallVector<Value>;

Values te::decompose(OpBuilder &outer, CompositeOpInterface op) {
  ImplicitLocOpBuilder builder(op.getLoc(), outer);
  builder.setInsertionPoint(op);
  Operation *before = op->getPrevNode();
  Values results = op.decompose(builder);
  auto label = op->getAttrOfType<StringAttr>(kLabelAttr);
  if (!label)
    label = builder.getStringAttr(op.getCompositeLabel());
  if (!label.empty())
    for (Operation *built = op->getPrevNode(); built != before; built = built->getPrevNode())
      built->setAttr(kLabelAttr, label);
  return results;
}

static Values copy(ImplicitLocOpBuilder &builder, Type result, Value input) {
  return map(builder, result, [](Scalar x) { return x; }, input);
}

Values ConvertOp::decompose(ImplicitLocOpBuilder &b) { return copy(b, getType(), getInput()); }
Values CopyOp::decompose(ImplicitLocOpBuilder &b) { return copy(b, getType(), getInput()); }
Values StopGradientOp::decompose(ImplicitLocOpBuilder &b) { return copy(b, getType(), getInput()); }

Values ZerosOp::decompose(ImplicitLocOpBuilder &builder) {
  return {ConstantOp::create(builder, getType(), builder.getF32FloatAttr(0))};
}

Values AddOp::decompose(ImplicitLocOpBuilder &builder) {
  return map(builder, getType(), [](Scalar a, Scalar b) { return a + b; }, getLhs(), getRhs());
}

Values DropoutOp::decompose(ImplicitLocOpBuilder &builder) {
  float rate = getRate().convertToFloat();
  Value bits = RandomBitsOp::create(builder, withElementType(getType(), builder.getF32Type()),
                                    getSeed(), getStream());
  auto drop = [&](Scalar x, Scalar drawn) {
    return select(isGreater(std::round(rate * 65536), drawn), 0.0f, x * (1 / (1 - rate)));
  };
  return map(builder, getType(), drop, getInput(), bits);
}

static Value createTable(ImplicitLocOpBuilder &builder, ArrayRef<float> values) {
  return ConstantOp::create(builder, getTensorType(Dim{std::ssize(values)}, builder.getF32Type()),
                            builder.getDenseF32ArrayAttr(values));
}

Values RopeOp::decompose(ImplicitLocOpBuilder &builder) {
  SmallVector<float> frequencies = computeFrequencies();
  int64_t pairs = std::ssize(frequencies), head = int64_t(getHeadDim());
  int64_t distance = getInterleaved() ? 1 : pairs;
  bool turnsAll = 2 * pairs == head;
  // A table that repeats in whole vectors shows the CUDA compiler that partners share a sine.
  SmallVector<float> table(turnsAll && distance % 8 == 0 ? pairs : head);
  for (int64_t column = 0; column < std::min(2 * pairs, std::ssize(table)); ++column) {
    float frequency = frequencies[getInterleaved() ? column / 2 : column % pairs];
    table[column] = getInverse() ? -frequency : frequency;
  }
  SmallVector<float> turning(head);
  std::fill_n(turning.begin(), 2 * pairs, 1.0f);

  Value input = asMatrix(builder, getInput());
  Shape perRow = getRowShape(input.getType());
  perRow.push_back({1});
  Value positions =
      ReshapeOp::create(builder, withShape(getPositions().getType(), perRow), getPositions());
  Value partners = RotateHalfOp::create(builder, input, head, 2 * pairs, distance);
  auto turn = [](Scalar x, Scalar partner, Scalar position, Scalar frequency, Scalar turns) {
    Scalar angle = toFloat(position) * frequency;
    Scalar sine = approximate(apply(ScalarKind::Sin, {angle}));
    Scalar cosine = approximate(apply(ScalarKind::Cos, {angle}));
    Scalar turned = fma(partner, sine, x * cosine);
    return turns ? select(isGreater(turns, 0.0f), turned, x) : turned;
  };
  Value turns = turnsAll ? Value() : createTable(builder, turning);
  Value result = map(builder, withShape(getType(), getShape(input.getType())), turn, input,
                     partners, positions, createTable(builder, table), turns)[0];
  return {reshapeTo(builder, getType(), result)};
}

Values ColumnSumOp::decompose(ImplicitLocOpBuilder &builder) {
  return {ReduceOp::create(builder, getType(), Reduction::Sum, asMatrix(builder, getInput()),
                           ReductionScope::PerColumn,
                           builder.getI64IntegerAttr(getColumns(getType())))};
}

std::string RequantizeOp::getCompositeLabel() { return ""; }

Values RequantizeOp::decompose(ImplicitLocOpBuilder &builder) {
  Type between = withElementType(getInput().getType(), getVia());
  Value decoded = DequantizeOp::create(builder, between, getInput(), getGroups());
  auto encode = BlockQuantizeOp::create(builder, getCopy().getType(), /*counts=*/Type(), decoded,
                                        /*amax=*/Value(), /*seed=*/Value(), getGroups(),
                                        /*stream=*/0, getEpsilon(), getPowerOfTwo(),
                                        /*hadamard=*/false, getNanOnInfinity());
  Values results = {encode.getCopy()};
  if (Value dequantized = getDequantized())
    results.push_back(dequantized.getType() == between
                          ? decoded
                          : ConvertOp::create(builder, dequantized.getType(), decoded));
  if (Value scales = getInputScales())
    results.push_back(SwizzledScalesOp::create(builder, scales.getType(), getInput(), getGroups()));
  return results;
}
