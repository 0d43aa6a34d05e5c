// The bodies of te.map: the upstream ops that they may hold, and arithmetic that builds them.

#ifndef TE_DIALECTS_TE_SCALAR_H
#define TE_DIALECTS_TE_SCALAR_H

#include "dialects/te/Ops.h"

namespace mlir::te {

/// One for each op that a body may hold. Whatever reads bodies switches over these, so a new one
/// does not compile until it has a definition, a derivative and device code.
enum class ScalarKind : uint8_t {
  // clang-format off
  Constant, Compare, Select,
  Add, Sub, Mul, Div, Neg, Fma, Maximum, Minimum, MaxNum, MinNum, Abs,
  Sqrt, Rsqrt, Exp, Log, Log1p, Pow, Tanh, Erf, Sin, Cos,
  AddI, SubI, MulI, MaxSI, MinSI, And, Or, Xor, ExtUI, SIToFP, UIToFP,
  // clang-format on
};

/// Nothing for an op that a body may not hold.
std::optional<ScalarKind> getScalarKind(Operation *op);

/// Fails unless each op before the terminator is one that a body may hold, with types that it may
/// have.
LogicalResult verifyScalarOps(Block &body);

/// The bits of a constant: those of an FP32 number, of an integer, or 0 or 1.
uint32_t getConstantBits(Attribute value);
uint32_t getConstantBits(Operation *constant);

/// Whether the op has `fastmath<afn>`.
bool mayApproximate(Operation *op);

/// The outcomes for which an `arith.cmpf` or an `arith.cmpi` is true.
struct Comparison {
  explicit Comparison(Operation *compare);

  bool less = false, equal = false, greater = false, unordered = false;
  bool isSigned = false;
};

/// A value in a body that is being built. Operations on it are appended to that body.
class Scalar {
public:
  Scalar() = default;
  explicit Scalar(Value value) : value(value) {}

  Value getValue() const { return value; }
  explicit operator bool() const { return bool(value); }

private:
  Value value;
};

/// A scalar, or a number that becomes one.
struct ScalarOperand {
  ScalarOperand(Scalar scalar) : scalar(scalar) {}
  ScalarOperand(float number) : number(number) {}

  Scalar scalar;
  float number = 0;
};

/// Appends an op that gives the type of its last operand. At least one of the operands is a scalar.
Scalar apply(ScalarKind kind, ArrayRef<ScalarOperand> operands);
/// `number`, in the body of `neighbour`.
Scalar getConstantBeside(Scalar neighbour, float number);
Scalar getIntegerBeside(Scalar neighbour, int32_t number);
Scalar toFloat(Scalar integer);
/// Gives the op that has just made `result` the flag `fastmath<afn>`.
Scalar approximate(Scalar result);
/// These give an `i1`, which is false if either side is a NaN. Integers are signed.
Scalar isGreater(ScalarOperand a, ScalarOperand b);
Scalar isEqual(ScalarOperand a, ScalarOperand b);
Scalar select(Scalar condition, ScalarOperand then, ScalarOperand otherwise);

inline Scalar operator+(ScalarOperand a, ScalarOperand b) { return apply(ScalarKind::Add, {a, b}); }
inline Scalar operator-(ScalarOperand a, ScalarOperand b) { return apply(ScalarKind::Sub, {a, b}); }
inline Scalar operator*(ScalarOperand a, ScalarOperand b) { return apply(ScalarKind::Mul, {a, b}); }
inline Scalar operator/(ScalarOperand a, ScalarOperand b) { return apply(ScalarKind::Div, {a, b}); }
inline Scalar operator-(Scalar x) { return apply(ScalarKind::Neg, {x}); }
inline Scalar fma(ScalarOperand a, ScalarOperand b, ScalarOperand c) {
  return apply(ScalarKind::Fma, {a, b, c});
}

using Scalars = SmallVector<Scalar>;

/// A te.map whose body is what `compute` makes of an element of each operand. Null operands are
/// left out, and have null scalars.
ValueRange createMap(ImplicitLocOpBuilder &builder, TypeRange results, ArrayRef<Value> operands,
                     function_ref<Scalars(ArrayRef<Scalar>)> compute);

/// The same with a parameter for each operand. `compute` gives a scalar, or one for each result.
template <class Compute, class... Operands>
ValueRange map(ImplicitLocOpBuilder &builder, TypeRange results, Compute compute,
               Operands... operands) {
  return createMap(builder, results, {Value(operands)...}, [&](ArrayRef<Scalar> elements) {
    return [&]<size_t... Index>(std::index_sequence<Index...>) {
      return Scalars{compute(elements[Index]...)};
    }(std::index_sequence_for<Operands...>());
  });
}

/// The type that a body has for the elements of a tensor.
Type getScalarType(Type tensor);

} // namespace mlir::te

#endif // TE_DIALECTS_TE_SCALAR_H
