// Arithmetic on tile values that reads like the formulas it builds.

#ifndef TE_LIB_KERNEL_FUSION_TILE_H
#define TE_LIB_KERNEL_FUSION_TILE_H

#include "dialects/kernel/Ops.h"

namespace mlir::te::kernel {

/// A value in a tile program. Operations on it are appended to that tile program.
class Tile {
public:
  explicit Tile(Value value = {}) : value(value) {}

  Value getValue() const { return value; }
  Location getLoc() const { return value.getLoc(); }
  OpBuilder getBuilder() const { return OpBuilder::atBlockEnd(Value(value).getParentBlock()); }

private:
  Value value;
};

/// A tile, or a number that becomes one.
struct Operand {
  Operand(Tile tile) : tile(tile) {}
  Operand(float number) : number(number) {}

  Tile tile;
  float number = 0;
};

/// At least one of the operands is a tile.
Tile compute(Function function, ArrayRef<Operand> operands);

/// Rounds to a narrower format, and leaves FP32 and integers alone.
Tile roundTo(Type format, Tile value);

inline Tile operator+(Operand a, Operand b) { return compute(Function::Add, {a, b}); }
inline Tile operator-(Operand a, Operand b) { return compute(Function::Sub, {a, b}); }
inline Tile operator*(Operand a, Operand b) { return compute(Function::Mul, {a, b}); }
inline Tile operator/(Operand a, Operand b) { return compute(Function::Div, {a, b}); }
inline Tile fma(Operand a, Operand b, Operand c) { return compute(Function::Fma, {a, b, c}); }
inline Tile min(Operand a, Operand b) { return compute(Function::Min, {a, b}); }
inline Tile max(Operand a, Operand b) { return compute(Function::Max, {a, b}); }
inline Tile abs(Tile x) { return compute(Function::Abs, {x}); }

inline Tile ifGreater(Operand a, Operand b, Operand then, Operand otherwise) {
  return compute(Function::IfGreater, {a, b, then, otherwise});
}

} // namespace mlir::te::kernel

#endif // TE_LIB_KERNEL_FUSION_TILE_H
