#include "ScalarBody.h"

#include "dialects/te/Scalar.h"

#include <bit>

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;

Words interpreter::toWords(const Tensor &tensor) {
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

} // namespace

SmallVector<Words> interpreter::runBody(Block &body, SmallVector<Words> arguments, int64_t count) {
  Registers registers(count);
  for (auto [argument, words] : llvm::zip_equal(body.getArguments(), arguments))
    registers[argument] = std::move(words);
  for (Operation &scalar : body.without_terminator())
    registers.run(&scalar);
  SmallVector<Words> results;
  for (Value yielded : body.back().getOperands())
    results.push_back(registers[yielded]);
  return results;
}
