// The gradient of a te.map is one te.map, which repeats what it needs of the body and then goes
// through it backwards. A te.reduce follows for each operand that was broadcast.

#include "Differentiable.h"
#include "ScalarDerivatives.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace mlir::te;

/// The floats of the body that depend on the operands that `isSource` picks.
static DenseSet<Value> findVaried(MapOp op, function_ref<bool(OpOperand &)> isSource) {
  DenseSet<Value> varied;
  for (OpOperand &operand : llvm::make_filter_range(op->getOpOperands(), isSource))
    varied.insert(op.getBody()->getArgument(operand.getOperandNumber()));
  for (Operation &scalar : op.getBody()->without_terminator())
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

/// Reverse mode over the body of `op`, in the body that `inputs` and `grads` belong to. Gives the
/// gradient of each operand, or null.
static Scalars differentiateBody(MapOp op, const Activity &activity, ArrayRef<Scalar> inputs,
                                 ArrayRef<Scalar> grads) {
  Block &body = *op.getBody();
  IRMapping copies;
  copies.map(body.getArguments(), llvm::map_range(inputs, std::mem_fn(&Scalar::getValue)));
  auto builder = OpBuilder::atBlockEnd(inputs.front().getValue().getParentBlock());
  for (Operation &scalar : body.without_terminator())
    builder.clone(scalar, copies);

  DenseSet<Value> varied =
      findVaried(op, [&](OpOperand &operand) { return activity.isActive(operand.get()); });
  DenseMap<Value, Scalar> adjoints;
  auto add = [&](Value value, Scalar term) {
    if (term && varied.contains(value))
      adjoints[value] = accumulate(adjoints.lookup(value), term);
  };
  for (auto [yielded, grad] : llvm::zip_equal(op.getYielded(), grads))
    add(yielded, grad);
  for (Operation &scalar : llvm::reverse(body.without_terminator()))
    if (Scalar adjoint = adjoints.lookup(scalar.getResult(0)))
      for (auto [operand, term] : llvm::zip_equal(
               scalar.getOperands(), differentiateScalarOp(copies.lookup(&scalar), adjoint)))
        add(operand, term);
  return llvm::map_to_vector(body.getArguments(),
                             [&](Value argument) { return adjoints.lookup(argument); });
}

/// Leaves a map only the operands that it reads, so that no others are saved for it.
static void eraseUnusedOperands(MapOp op) {
  BitVector unused;
  for (Value argument : op.getBody()->getArguments())
    unused.push_back(argument.use_empty());
  op->eraseOperands(unused);
  op.getBody()->eraseArguments(unused);
}

namespace {
struct Rules : Pullback {
  static bool passesGradient(MapOp op, OpResult result, OpOperand &operand) {
    return findVaried(op, [&](OpOperand &each) { return &each == &operand; })
        .contains(op.getYielded()[result.getResultNumber()]);
  }

  void apply(MapOp op) const {
    SmallVector<OpOperand *> wanted;
    SmallVector<Type> types;
    for (OpOperand &operand : op->getOpOperands()) {
      if (!activity.isActive(operand.get()) || llvm::none_of(op->getResults(), [&](OpResult each) {
            return grads[each.getResultNumber()] && passesGradient(op, each, operand);
          }))
        continue;
      wanted.push_back(&operand);
      types.push_back(isBroadcast(op, operand)
                          ? withElementType(op.getDomain(), builder.getF32Type())
                          : operand.get().getType());
    }

    SmallVector<Value> operands(op.getInputs());
    llvm::append_range(operands, grads);
    ValueRange terms = createMap(builder, types, operands, [&](ArrayRef<Scalar> elements) {
      Scalars all = differentiateBody(op, activity, elements.drop_back(grads.size()),
                                      elements.take_back(grads.size()));
      return llvm::map_to_vector(wanted,
                                 [&](OpOperand *each) { return all[each->getOperandNumber()]; });
    });
    eraseUnusedOperands(terms.front().getDefiningOp<MapOp>());
    for (auto [operand, term] : llvm::zip_equal(wanted, terms))
      addTerms(op, *operand, cast<OpResult>(term));
  }

private:
  static bool isBroadcast(MapOp op, OpOperand &operand) {
    return getShape(operand.get().getType()) != getShape(op.getDomain());
  }

  /// `result` has what each element of the results adds to the gradient of `operand`.
  void addTerms(MapOp op, OpOperand &operand, OpResult result) const {
    Value target = operand.get(), terms = result;
    // A gradient that only passes through, as in a sum, needs no copy.
    auto gradientMap = cast<MapOp>(result.getOwner());
    if (auto same = dyn_cast<BlockArgument>(gradientMap.getYielded()[result.getResultNumber()])) {
      Value source = gradientMap.getInputs()[same.getArgNumber()];
      if (isBroadcast(op, operand) || source.getType() == target.getType())
        terms = source;
    }
    if (!isBroadcast(op, operand))
      return gradients.add(target, terms);

    auto sum = [&](ReductionScope scope, IntegerAttr width) {
      derive<ReduceOp>(target, Reduction::Sum, terms, scope, width);
    };
    Mapping mapping = op.getOperandMapping(operand);
    if (mapping == Mapping::Scalar)
      return sum(ReductionScope::Scalar, nullptr);
    int64_t columns = getColumns(target.getType());
    if (mapping == Mapping::PerColumn)
      return sum(ReductionScope::PerColumn, builder.getI64IntegerAttr(columns));
    sum(ReductionScope::PerRow, builder.getI64IntegerAttr(getColumns(op.getDomain()) / columns));
  }
};
} // namespace

void te::attachMapRule(MLIRContext &context) { attachRules<Rules, MapOp>(context); }
