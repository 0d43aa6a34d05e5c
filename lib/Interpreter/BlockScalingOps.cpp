#include "Frame.h"
#include "te/Interpreter/Parallel.h"
#include "te/Interpreter/Random.h"
#include "te/Interpreter/Scaling.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using llvm::divideCeilSigned;

constexpr float kLargestF32 = std::numeric_limits<float>::max();
/// The largest E4M3 scale times the largest E2M1 code.
constexpr float kFp4Range = 448 * 6;

static float roundTo(DataType type, float value) {
  std::array<std::byte, sizeof(float)> code{};
  narrow(type, &value, code.data(), 1);
  widen(type, code.data(), &value, 1);
  return value;
}

Floats interpreter::transformHadamard(const Frame &frame, Value value) {
  Tensor input = frame.get(value);
  Floats values = input.toFloats();
  int64_t columns = input.getColumns(), runElements = kHadamardRows * columns;
  forEachIndex(input.getRows() / kHadamardRows, runElements, [&](int64_t index) {
    MutableArrayRef<float> run = MutableArrayRef(values).slice(index * runElements, runElements);
    auto getRow = [&](int64_t row) { return run.slice(row * columns, columns); };
    for (int64_t row : llvm::seq(kHadamardRows))
      if (kHadamardSigns >> row & 1)
        for (float &element : getRow(row))
          element = -element;
    for (int64_t distance = 1; distance < kHadamardRows; distance *= 2)
      for (int64_t row : llvm::seq(kHadamardRows))
        if ((row & distance) == 0)
          for (auto [a, b] : llvm::zip_equal(getRow(row), getRow(row + distance)))
            std::tie(a, b) = std::pair(a + b, a - b);
    for (float &element : run)
      element *= 0.25F;
  });
  return Tensor::fromFloats(input.getType(), input.getShape(), values).toFloats();
}

namespace {

/// Chooses the scale of each block.
struct BlockRule {
  struct Choice {
    float factor, stored;
  };

  template <class Op>
  BlockRule(Op op, Type inputElement)
      : scaleType(getDataType(op.getCopy().getType().getScaleType())),
        largest(getLargestValue(getElementType(op.getCopy().getType()))),
        cap(getLargestValue(inputElement)), epsilon(op.getEpsilon().convertToFloat()),
        powerOfTwo(op.getPowerOfTwo()) {}

  Choice choose(float blockAmax, bool hasNan) const {
    if (scaleType == DataType::F32) {
      float factor = computeScale(blockAmax, largest, epsilon, powerOfTwo, cap);
      return {factor, 1 / factor};
    }
    if (scaleType == DataType::F8E8M0) {
      float stored = roundTo(scaleType, blockAmax * (1 / largest));
      return {1 / stored, stored};
    }
    float global = std::fmin(kFp4Range / tensorAmax, kLargestF32);
    if (tensorAmax == 0 || global == 0)
      global = 1;
    float stored = hasNan ? std::numeric_limits<float>::quiet_NaN()
                          : roundTo(scaleType, blockAmax * (global * (1 / largest)));
    return {std::fmin(1 / (stored * (1 / global)), kLargestF32), stored};
  }

  DataType scaleType;
  float largest, cap, epsilon;
  bool powerOfTwo;
  float tensorAmax = 1;
};

} // namespace

/// Multiplies each block of `values` by its factor, and returns what undoes that.
static Scales scaleBlocks(Floats &values, QuantizedType type, const BlockRule &rule) {
  int64_t columns = getColumns(type), rows = std::ssize(values) / columns;
  int64_t height = type.getBlockRows(), width = type.getBlockColumns();
  ScaleLayout layout = getScaleLayout(type, rows);
  int64_t entries = divideCeilSigned(columns, layout.columns);
  Floats stored(divideCeilSigned(rows, layout.rows) * entries);

  forEachIndex(divideCeilSigned(rows, height), height * columns, [&](int64_t band) {
    auto bandRows = llvm::seq(band * height, std::min(rows, (band + 1) * height));
    for (int64_t first = 0; first < columns; first += width) {
      int64_t length = std::min(width, columns - first);
      float amax = 0;
      bool hasNan = false;
      for (int64_t row : bandRows) {
        ArrayRef<float> line = ArrayRef(values).slice(row * columns + first, length);
        amax = std::max(amax, computeAmax(line));
        hasNan |= llvm::any_of(line, [](float value) { return std::isnan(value); });
      }
      BlockRule::Choice choice = rule.choose(amax, hasNan);
      for (int64_t row : bandRows)
        for (float &value : MutableArrayRef(values).slice(row * columns + first, length))
          value *= choice.factor;
      for (int64_t row = *bandRows.begin(); row < *bandRows.end(); row += layout.rows)
        for (int64_t column = first; column < first + length; column += layout.columns)
          stored[row / layout.rows * entries + column / layout.columns] = choice.stored;
    }
  });
  return {
      rule.tensorAmax,
      Tensor::fromFloats(rule.scaleType, {divideCeilSigned(rows, layout.rows), entries}, stored)};
}

static void roundAtRandom(Floats &values, BlockQuantizeOp op, const Frame &frame) {
  std::vector<int64_t> seed = frame.get(op.getSeed()).toIntegers();
  QuantizedType type = op.getCopy().getType();
  int64_t columns = getColumns(type);
  bool columnwise = type.isColumnwise();
  forEachIndex(std::ssize(values) / columns, columns, [&](int64_t row) {
    ElementBits bits(seed[0], seed[1], op.getStream());
    for (int64_t column : llvm::seq(columns)) {
      float &value = values[row * columns + column];
      // NOLINTNEXTLINE(readability-suspicious-call-argument): columnwise codes are transposed.
      uint32_t drawn = columnwise ? bits.get(column, row) : bits.get(row, column);
      value = roundStochastically(value, drawn >> 8);
    }
  });
}

void interpreter::evaluate(BlockQuantizeOp op, Frame &frame) {
  BlockRule rule(op, getElementType(op.getInput().getType()));
  if (op.getAmax())
    rule.tensorAmax = frame.getScalar(op.getAmax());
  Floats values =
      op.getHadamard() ? transformHadamard(frame, op.getInput()) : frame.getFloats(op.getInput());
  Floats scaled = values;
  Scales scales = scaleBlocks(scaled, op.getCopy().getType(), rule);
  Floats rounded = scaled;
  if (op.getSeed())
    roundAtRandom(rounded, op, frame);
  frame.setFloats(op.getCopy(), rounded, scales);
  if (op.getCounts())
    setCounts(frame, op.getCounts(), values, scaled, op.getCopy());
}

Floats interpreter::decode(const Frame &frame, Value quantized, bool blocksOnly) {
  auto type = cast<QuantizedType>(quantized.getType());
  Floats values = frame.getFloats(quantized);
  Scales scales = frame.getScales(quantized);
  if (!scales.blocks) {
    for (float &value : values)
      value *= scales.whole;
    return values;
  }

  Floats factors = scales.blocks->toFloats();
  if (type.isFp4() && !blocksOnly)
    for (float &factor : factors)
      factor = (factor * scales.whole) * (1 / kFp4Range);
  int64_t columns = getColumns(type), rows = std::ssize(values) / columns;
  int64_t entries = scales.blocks->getColumns();
  ScaleLayout layout = getScaleLayout(type, rows);
  forEachIndex(rows, columns, [&](int64_t row) {
    for (int64_t column : llvm::seq(columns))
      values[row * columns + column] *=
          factors[row / layout.rows * entries + column / layout.columns];
  });
  return values;
}

void interpreter::evaluate(DequantizeOp op, Frame &frame) {
  frame.setFloats(op, decode(frame, op.getInput(), op.getBlocksOnly()));
}

void interpreter::evaluate(RequantizeOp op, Frame &frame) {
  Tensor between = Tensor::fromFloats(getDataType(op.getVia()), frame.getShape(op.getInput()),
                                      decode(frame, op.getInput()));
  if (op.getDequantized())
    frame.set(op.getDequantized(), between);
  Floats values = between.toFloats();
  Scales scales = scaleBlocks(values, op.getCopy().getType(), BlockRule(op, op.getVia()));
  frame.setFloats(op.getCopy(), values, scales);
}

void interpreter::evaluate(SwizzleOp op, Frame &frame) {
  frame.set(op, frame.get(op.getInput()), frame.getScales(op.getInput()));
}

float interpreter::getGlobalScale(const Frame &frame, Value lhs, Value rhs) {
  return (frame.getScales(lhs).whole * frame.getScales(rhs).whole) * (1 / (kFp4Range * kFp4Range));
}

void interpreter::evaluate(GlobalScaleOp op, Frame &frame) {
  frame.setFloats(op, getGlobalScale(frame, op.getLhs(), op.getRhs()));
}
