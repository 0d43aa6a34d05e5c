// The gradient of a te.map is one te.map, which repeats what it needs of the body and then goes
// through it backwards. A te.reduce follows for each operand that was broadcast.

#include "Differentiable.h"
#include "ScalarBodies.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace mlir::te;

/// Leaves a map only the operands that it reads, so that no others are saved for it.
static void eraseUnusedOperands(MapOp op) {
  BitVector unused;
  for (Value argument : op.getBody()->getArguments())
    unused.push_back(argument.use_empty());
  op->eraseOperands(unused);
  op.getBody()->eraseArguments(unused);
}

/// The arguments of the body for the operands that `isSource` picks.
static SmallVector<Value> getSources(MapOp op, function_ref<bool(OpOperand &)> isSource) {
  SmallVector<Value> sources;
  for (OpOperand &operand : llvm::make_filter_range(op->getOpOperands(), isSource))
    sources.push_back(op.getBody()->getArgument(operand.getOperandNumber()));
  return sources;
}

namespace {
struct Rules : Pullback {
  static bool passesGradient(MapOp op, OpResult result, OpOperand &operand) {
    return findVaried(*op.getBody(), op.getBody()->getArgument(operand.getOperandNumber()))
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
      IRMapping copies;
      Scalars all = differentiateBody(
          *op.getBody(),
          getSources(op, [&](OpOperand &each) { return activity.isActive(each.get()); }),
          elements.drop_back(grads.size()), elements.take_back(grads.size()), copies);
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
