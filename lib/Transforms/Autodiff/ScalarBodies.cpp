#include "ScalarBodies.h"

#include "ScalarDerivatives.h"

using namespace mlir;
using namespace mlir::te;

DenseSet<Value> te::findVaried(Block &body, ValueRange sources) {
  DenseSet<Value> varied(sources.begin(), sources.end());
  for (Operation &scalar : body.without_terminator())
    if (scalar.getResult(0).getType().isF32() &&
        llvm::any_of(scalar.getOperands(), [&](Value value) { return varied.contains(value); }))
      varied.insert(scalar.getResult(0));
  return varied;
}

/// `total + term`, with the last op of either folded into the sum where that saves an instruction.
static Scalar accumulate(Scalar total, Scalar term) {
  if (!total)
    return term;
  for (auto [a, b] : {std::pair(total, term), std::pair(term, total)}) {
    Operation *last = b.getValue().getDefiningOp();
    if (last && getScalarKind(last) == ScalarKind::Mul)
      return fma(Scalar(last->getOperand(0)), Scalar(last->getOperand(1)), a);
    if (last && getScalarKind(last) == ScalarKind::Neg)
      return a - Scalar(last->getOperand(0));
  }
  return total + term;
}

Scalars te::differentiateBody(Block &body, ValueRange sources, ArrayRef<Scalar> inputs,
                              ArrayRef<Scalar> grads, IRMapping &copies) {
  copies.map(body.getArguments(), llvm::map_range(inputs, std::mem_fn(&Scalar::getValue)));
  auto builder = OpBuilder::atBlockEnd(inputs.front().getValue().getParentBlock());
  for (Operation &scalar : body.without_terminator())
    builder.clone(scalar, copies);

  DenseSet<Value> varied = findVaried(body, sources);
  DenseMap<Value, Scalar> adjoints;
  auto add = [&](Value value, Scalar term) {
    if (term && varied.contains(value))
      adjoints[value] = accumulate(adjoints.lookup(value), term);
  };
  for (auto [yielded, grad] : llvm::zip_equal(body.back().getOperands(), grads))
    add(yielded, grad);
  for (Operation &scalar : llvm::reverse(body.without_terminator()))
    if (Scalar adjoint = adjoints.lookup(scalar.getResult(0)))
      for (auto [operand, term] : llvm::zip_equal(
               scalar.getOperands(), differentiateScalarOp(copies.lookup(&scalar), adjoint)))
        add(operand, term);
  return llvm::map_to_vector(body.getArguments(),
                             [&](Value argument) { return adjoints.lookup(argument); });
}

void te::addDerivatives(Block &body, ArrayRef<Value> sources, Region &target) {
  Block &both = target.emplaceBlock();
  Scalars inputs;
  for (BlockArgument argument : body.getArguments())
    inputs.emplace_back(both.addArgument(argument.getType(), argument.getLoc()));
  IRMapping copies;
  Scalars all =
      differentiateBody(body, sources, inputs, getConstantBeside(inputs.front(), 1), copies);
  SmallVector<Value> yielded = {copies.lookup(body.back().getOperand(0))};
  for (Value source : sources) {
    Scalar derivative = all[cast<BlockArgument>(source).getArgNumber()];
    yielded.push_back((derivative ? derivative : getConstantBeside(inputs.front(), 0)).getValue());
  }
  auto builder = OpBuilder::atBlockEnd(&both);
  YieldOp::create(builder, body.back().getLoc(), yielded);
}
