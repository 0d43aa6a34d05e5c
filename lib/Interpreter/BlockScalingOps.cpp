#include "Casts.h"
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

Floats interpreter::transformHadamard(const Tensor &input) {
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
        powerOfTwo(op.getPowerOfTwo()), nanOnInfinity(op.getNanOnInfinity()) {}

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
  bool powerOfTwo, nanOnInfinity;
  float tensorAmax = 1;
};

} // namespace

/// Multiplies each block of `values` by its factor, and returns what undoes that.
static Tensor scaleBlocks(Floats &values, QuantizedType type, const BlockRule &rule) {
  int64_t columns = getColumns(type), rows = std::ssize(values) / columns;
  int64_t height = type.getBlockRows(), width = type.getBlockColumns();
  ScaleLayout layout = getScaleLayout(getUngrouped(type), rows);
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
      if (rule.nanOnInfinity && std::isinf(amax))
        choice.factor = std::numeric_limits<float>::quiet_NaN();
      for (int64_t row : bandRows)
        for (float &value : MutableArrayRef(values).slice(row * columns + first, length))
          value *= choice.factor;
      for (int64_t row = *bandRows.begin(); row < *bandRows.end(); row += layout.rows)
        for (int64_t column = first; column < first + length; column += layout.columns)
          stored[row / layout.rows * entries + column / layout.columns] = choice.stored;
    }
  });
  return Tensor::fromFloats(rule.scaleType, {divideCeilSigned(rows, layout.rows), entries}, stored);
}

static Tensor narrowCodes(ArrayRef<float> values, QuantizedType type) {
  int64_t columns = getColumns(type);
  return Tensor::fromFloats(getDataType(getElementType(type)),
                            {std::ssize(values) / columns, columns}, values);
}

static void roundAtRandom(Floats &values, int64_t firstRow, BlockQuantizeOp op,
                          const Frame &frame) {
  std::vector<int64_t> seed = frame.get(op.getSeed()).toIntegers();
  QuantizedType type = op.getCopy().getType();
  int64_t columns = getColumns(type);
  bool columnwise = type.isColumnwise();
  forEachIndex(std::ssize(values) / columns, columns, [&](int64_t row) {
    ElementBits bits(seed[0], seed[1], op.getStream());
    for (int64_t column : llvm::seq(columns)) {
      float &value = values[row * columns + column];
      // Columnwise codes are stored transposed.
      uint32_t drawn =
          columnwise ? bits.get(column, firstRow + row) : bits.get(firstRow + row, column);
      value = roundStochastically(value, drawn >> 8);
    }
  });
}

void interpreter::evaluate(BlockQuantizeOp op, Frame &frame) {
  QuantizedType type = op.getCopy().getType();
  Groups groups = getGroups(frame, op.getGroups(), op.getCopy());
  BlockRule rule(op, getElementType(op.getInput().getType()));
  Counts counts(op.getCounts());
  std::vector<Quantized> parts;
  for (const Group &group : groups) {
    if (op.getAmax())
      rule.tensorAmax = frame.getFloats(op.getAmax())[group.index];
    Tensor input = getRows(frame.get(op.getInput()), group);
    Floats values = op.getHadamard() ? transformHadamard(input) : input.toFloats();
    Floats scaled = values;
    Tensor blocks = scaleBlocks(scaled, type, rule);
    Floats rounded = scaled;
    if (op.getSeed())
      roundAtRandom(rounded, group.firstPadded, op, frame);
    parts.push_back({narrowCodes(rounded, type), rule.tensorAmax, blocks});
    counts.add(values, scaled, parts.back().codes, type);
  }
  setQuantized(frame, op.getCopy(), groups, parts);
  counts.set(frame);
}

Floats interpreter::decode(const Quantized &part, QuantizedType type, bool blocksOnly) {
  Floats values = part.codes.toFloats();
  if (!part.blocks) {
    for (float &value : values)
      value *= part.whole;
    return values;
  }

  Floats factors = part.blocks->toFloats();
  if (type.isFp4() && !blocksOnly)
    for (float &factor : factors)
      factor = (factor * part.whole) * (1 / kFp4Range);
  int64_t columns = getColumns(type), rows = std::ssize(values) / columns;
  int64_t entries = part.blocks->getColumns();
  ScaleLayout layout = getScaleLayout(type, rows);
  forEachIndex(rows, columns, [&](int64_t row) {
    for (int64_t column : llvm::seq(columns))
      values[row * columns + column] *=
          factors[row / layout.rows * entries + column / layout.columns];
  });
  return values;
}

/// Each group of `input`, decoded and rounded to `element`.
static std::vector<Tensor> decodeGroups(const Frame &frame, TypedValue<QuantizedType> input,
                                        const Groups &groups, Type element, bool blocksOnly) {
  std::vector<Tensor> parts;
  for (const Group &group : groups) {
    Quantized part = getQuantized(frame, input, group);
    parts.push_back(Tensor::fromFloats(getDataType(element), part.codes.getShape(),
                                       decode(part, input.getType(), blocksOnly)));
  }
  return parts;
}

void interpreter::evaluate(DequantizeOp op, Frame &frame) {
  Groups groups = getGroups(frame, op.getGroups(), op.getInput());
  std::vector<Tensor> parts =
      decodeGroups(frame, op.getInput(), groups, op.getType().getElementType(), op.getBlocksOnly());
  frame.set(op, joinRows(frame.getShape(op), groups, parts));
}

static void setSwizzledScales(Frame &frame, Value result, TypedValue<QuantizedType> input,
                              const Groups &groups) {
  ScaleLayout layout = getScaleLayout(input.getType().withSwizzled(true), 0);
  Extents shape = frame.getShape(result);
  Bytes bytes(getElementCount(shape));
  for (const Group &group : groups) {
    Tensor own = *getQuantized(frame, input, group).blocks;
    for (int64_t row : llvm::seq(group.rows))
      for (int64_t block : llvm::seq(own.getColumns()))
        bytes[layout.locate(group.firstPadded + row, block * layout.columns)] =
            own.getBytes()[row * own.getColumns() + block];
  }
  frame.set(result, Tensor(DataType::F8E8M0, shape, std::move(bytes)));
}

void interpreter::evaluate(SwizzledScalesOp op, Frame &frame) {
  setSwizzledScales(frame, op, op.getInput(), getGroups(frame, op.getGroups(), op.getInput()));
}

void interpreter::evaluate(RequantizeOp op, Frame &frame) {
  Groups ofInput = getGroups(frame, op.getGroups(), op.getInput());
  std::vector<Tensor> decoded =
      decodeGroups(frame, op.getInput(), ofInput, op.getVia(), /*blocksOnly=*/false);
  Tensor between = joinRows(frame.getLive(getShape(op.getInput().getType())), ofInput, decoded);
  if (op.getDequantized())
    frame.setFloats(op.getDequantized(), between.toFloats());
  if (op.getInputScales())
    setSwizzledScales(frame, op.getInputScales(), op.getInput(), ofInput);

  QuantizedType type = op.getCopy().getType();
  Groups groups = getGroups(frame, op.getGroups(), op.getCopy());
  std::vector<Quantized> parts;
  for (const Group &group : groups) {
    Floats values = getRows(between, group).toFloats();
    Tensor blocks = scaleBlocks(values, type, BlockRule(op, op.getVia()));
    parts.push_back({narrowCodes(values, type), 1, blocks});
  }
  setQuantized(frame, op.getCopy(), groups, parts);
}

void interpreter::evaluate(SwizzleOp op, Frame &frame) {
  Groups groups = getGroups(frame, op.getGroups(), op.getInput());
  std::vector<Quantized> parts;
  for (const Group &group : groups)
    parts.push_back(getQuantized(frame, op.getInput(), group));
  setQuantized(frame, op, groups, parts);
}

float interpreter::getGlobalScale(float lhs, float rhs) {
  return (lhs * rhs) * (1 / (kFp4Range * kFp4Range));
}

void interpreter::evaluate(GlobalScaleOp op, Frame &frame) {
  Floats factors = frame.getScales(op.getLhs()).whole;
  for (auto [factor, other] : llvm::zip_equal(factors, frame.getScales(op.getRhs()).whole))
    factor = getGlobalScale(factor, other);
  frame.setFloats(op, factors);
}
