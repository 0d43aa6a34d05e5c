// Runs the body of a te.map, one op at a time over a run of elements.

#include "Frame.h"
#include "dialects/te/Scalar.h"
#include "te/Interpreter/Parallel.h"

#include <bit>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;

/// Elements as a body holds them: the bits of FP32 numbers or of integers, with 1 for true.
using Words = std::vector<uint32_t>;

static Words toWords(const Tensor &tensor) {
  if (tensor.getType() == DataType::I32) {
    std::vector<int64_t> integers = tensor.toIntegers();
    return {integers.begin(), integers.end()};
  }
  Floats floats = tensor.toFloats();
  if (tensor.getType() == DataType::Bool)
    return {floats.begin(), floats.end()};
  Words words(floats.size());
  llvm::transform(floats, words.begin(), std::bit_cast<uint32_t, float>);
  return words;
}

static void setWords(Frame &frame, Value value, const Words &words) {
  Type element = getElementType(value.getType());
  if (element.isInteger(32))
    return frame.setIntegers(value, std::vector<int64_t>(words.begin(), words.end()));
  Floats floats(words.begin(), words.end());
  if (!element.isInteger(1))
    llvm::transform(words, floats.begin(), std::bit_cast<float, uint32_t>);
  frame.setFloats(value, floats);
}

/// IEEE 754's maximum, in which a NaN wins and -0 is below +0.
static float getMaximum(float a, float b) {
  return llvm::maximum(APFloat(a), APFloat(b)).convertToFloat();
}

/// The same, in which a NaN loses.
static float getMaxNum(float a, float b) {
  if (std::isnan(a) || std::isnan(b))
    return std::isnan(a) ? b : a;
  return a == b ? (std::signbit(a) ? b : a) : std::max(a, b);
}

namespace {

/// The values of a body, for one run of elements.
class Registers {
public:
  explicit Registers(int64_t count) : count(count) {}

  Words &operator[](Value value) { return values[value]; }

  void run(Operation *op) {
    using enum ScalarKind;
    using I = int32_t;
    using U = uint32_t;
    switch (*getScalarKind(op)) {
    case Constant:
      return values[op->getResult(0)].assign(count, getConstantBits(op));
    case Compare:
      if (op->getOperand(0).getType().isF32())
        return compare<float>(op);
      return Comparison(op).isSigned ? compare<I>(op) : compare<U>(op);
    case Select:
      return apply<U, 3>(op, [](U condition, U a, U b) { return condition ? a : b; });
    case Add:
      return apply<float, 2>(op, std::plus());
    case Sub:
      return apply<float, 2>(op, std::minus());
    case Mul:
      return apply<float, 2>(op, std::multiplies());
    case Div:
      return apply<float, 2>(op, std::divides());
    case Neg:
      return apply<float, 1>(op, std::negate());
    case Fma:
      return apply<float, 3>(op, fmaf);
    case Maximum:
      return apply<float, 2>(op, getMaximum);
    case Minimum:
      return apply<float, 2>(op, [](float a, float b) { return -getMaximum(-a, -b); });
    case MaxNum:
      return apply<float, 2>(op, getMaxNum);
    case MinNum:
      return apply<float, 2>(op, [](float a, float b) { return -getMaxNum(-a, -b); });
    case Abs:
      return apply<float, 1>(op, fabsf);
    case Sqrt:
      return apply<float, 1>(op, sqrtf);
    case Rsqrt:
      return apply<float, 1>(op, [](float x) { return 1 / std::sqrt(x); });
    case Exp:
      return apply<float, 1>(op, expf);
    case Log:
      return apply<float, 1>(op, logf);
    case Log1p:
      return apply<float, 1>(op, log1pf);
    case Pow:
      return apply<float, 2>(op, powf);
    case Tanh:
      return apply<float, 1>(op, tanhf);
    case Erf:
      return apply<float, 1>(op, erff);
    case Sin:
      return apply<float, 1>(op, sinf);
    case Cos:
      return apply<float, 1>(op, cosf);
    case AddI:
      return apply<U, 2>(op, std::plus());
    case SubI:
      return apply<U, 2>(op, std::minus());
    case MulI:
      return apply<U, 2>(op, std::multiplies());
    case MaxSI:
      return apply<I, 2>(op, [](I a, I b) { return std::max(a, b); });
    case MinSI:
      return apply<I, 2>(op, [](I a, I b) { return std::min(a, b); });
    case And:
      return apply<U, 2>(op, std::bit_and());
    case Or:
      return apply<U, 2>(op, std::bit_or());
    case Xor:
      return apply<U, 2>(op, std::bit_xor());
    case ExtUI:
      return apply<U, 1>(op, std::identity());
    case SIToFP:
      return apply<I, 1>(op, [](I x) { return float(x); });
    case UIToFP:
      return apply<U, 1>(op, [](U x) { return float(x); });
    }
  }

private:
  /// Gives `function` the operands of `op` as values of type T.
  template <class T, size_t Arity, class Function>
  void apply(Operation *op, Function function) {
    Words result(count);
    [&]<size_t... Index>(std::index_sequence<Index...>) {
      const uint32_t *operands[] = {values.at(op->getOperand(Index)).data()...};
      for (int64_t at = 0; at < count; ++at)
        result[at] = std::bit_cast<uint32_t>(function(std::bit_cast<T>(operands[Index][at])...));
    }(std::make_index_sequence<Arity>());
    values[op->getResult(0)] = std::move(result);
  }

  template <class T>
  void compare(Operation *op) {
    apply<T, 2>(op, [holds = Comparison(op)](T a, T b) -> uint32_t {
      return a < b ? holds.less : a > b ? holds.greater : a == b ? holds.equal : holds.unordered;
    });
  }

  int64_t count;
  DenseMap<Value, Words> values;
};

/// An operand, read at the positions of the results' elements.
struct Broadcast {
  Words words;
  /// How many neighbouring positions share an element. After the last, the elements start again.
  int64_t repeats;

  Words read(int64_t begin, int64_t end) const {
    Words run(end - begin);
    for (int64_t at = begin; at < end; ++at)
      run[at - begin] = words[at / repeats % std::ssize(words)];
    return run;
  }
};

} // namespace

void interpreter::evaluate(MapOp op, Frame &frame) {
  int64_t elements = getElementCount(frame.getShape(op.getResult(0)));
  std::vector<Broadcast> inputs;
  for (OpOperand &operand : op->getOpOperands()) {
    int64_t repeats = op.getOperandMapping(operand) == Mapping::PerRow
                          ? getColumns(op.getDomain()) / getColumns(operand.get().getType())
                          : 1;
    inputs.push_back({toWords(frame.get(operand.get())), repeats});
  }
  std::vector<Words> results(op.getNumResults(), Words(elements));
  forEachRange(
      elements, std::ssize(op.getBody()->getOperations()), [&](int64_t begin, int64_t end) {
        Registers registers(end - begin);
        for (auto [argument, input] : llvm::zip_equal(op.getBody()->getArguments(), inputs))
          registers[argument] = input.read(begin, end);
        for (Operation &scalar : op.getBody()->without_terminator())
          registers.run(&scalar);
        for (auto [yielded, result] : llvm::zip_equal(op.getYielded(), results))
          llvm::copy(registers[yielded], result.begin() + begin);
      });
  for (auto [value, words] : llvm::zip_equal(op.getResults(), results))
    setWords(frame, value, words);
}

void interpreter::evaluate(YieldOp, Frame &) { llvm_unreachable("only a te.map holds one"); }

void interpreter::evaluate(ConstantOp op, Frame &frame) {
  if (auto list = dyn_cast<DenseF32ArrayAttr>(op.getValue()))
    return frame.setFloats(op, list);
  setWords(frame, op, Words(getElementCount(frame.getShape(op)), getConstantBits(op.getValue())));
}
