#include "Tile.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

Tile kernel::compute(Function function, ArrayRef<Operand> operands) {
  Tile anchor = llvm::find_if(operands, [](Operand each) { return each.tile.getValue(); })->tile;
  OpBuilder builder = anchor.getBuilder();
  SmallVector<Value> inputs;
  for (Operand operand : operands) {
    Value input = operand.tile.getValue();
    if (!input)
      input = SplatOp::create(builder, anchor.getLoc(), builder.getF32FloatAttr(operand.number));
    inputs.push_back(input);
  }
  return Tile(ComputeOp::create(builder, anchor.getLoc(), function, inputs));
}

Tile kernel::roundTo(Type format, Tile value) {
  if (format.isF32() || format.isInteger())
    return value;
  OpBuilder builder = value.getBuilder();
  return Tile(RoundOp::create(builder, value.getLoc(), value.getValue(), format));
}
