// Values that the program makes of nothing, or of a few integers, such as positions and masks. They
// are first taken to be whole, and are made again for each split that a user asks for.

#include "Sharder.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::shard;

static bool reducesRows(Operation *op) {
  auto reduce = dyn_cast<ReduceOp>(op);
  return reduce && reduce.getScope() == ReductionScope::PerRow && getColumns(reduce.getType()) == 1;
}

void Sharder::findGenerators() {
  // The floats that come of no float entry value, and so want no gradient.
  DenseSet<Value> inactive;
  auto isInactive = [&](Value value) {
    return inactive.contains(value) ||
           (!isFloatTensor(value.getType()) && !isa<QuantizedType>(value.getType()));
  };
  auto generates = [&](Operation *op) {
    if (isa<ReshapeOp>(op))
      return isGenerated(op->getOperand(0));
    const OpMapping *mapping = findMapping(op);
    if (!mapping || (isa<ReduceOp>(op) && !reducesRows(op)))
      return false;
    return llvm::all_of(op->getOpOperands(), [&](OpOperand &operand) {
      // A seed or a scalar is the same for all elements. So is a vector for all rows, and nothing
      // will ask for a split of the columns if they are only reduced.
      Mapping kind = mapping->operands[operand.getOperandNumber()].kind;
      bool isShared = kind == Mapping::Scalar || kind == Mapping::Opaque ||
                      (kind == Mapping::PerColumn && llvm::all_of(op->getUsers(), reducesRows));
      return isGenerated(operand.get()) || (isShared && isInactive(operand.get()));
    });
  };
  for (Operation &op : entry.front().without_terminator()) {
    if (llvm::all_of(op.getOperands(), isInactive))
      inactive.insert_range(op.getResults());
    if (generates(&op))
      generators.insert(&op);
  }
}

LogicalResult Sharder::regenerate(OpOperand &operand, const Layout &layout) {
  auto original = cast<OpResult>(operand.get());
  for (const auto &[made, part] : regenerated[original])
    if (made == layout) {
      operand.set(part);
      return success();
    }

  Operation *op = original.getOwner();
  OpBuilder::InsertionGuard guard(builder);
  builder.setInsertionPoint(op);
  Operation *copy = builder.clone(*op);
  builder.setInsertionPoint(copy);
  operand.set(copy->getResult(original.getResultNumber()));
  if (const OpMapping *mapping = findMapping(op))
    mappings.insert({copy, *mapping});
  if (failed(isa<ReshapeOp>(op) ? impose(operand.get(), layout)
                                : applyMappedRule(copy, layout, *this)))
    return failure();
  regenerated[original].emplace_back(layout, operand.get());
  return success();
}

LogicalResult Sharder::eraseUnusedGenerators() {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(entry.front()))) {
    if (!generators.contains(&op))
      continue;
    // Each rank draws its own part, so two layouts would hold different bits.
    if (auto bits = dyn_cast<RandomBitsOp>(op);
        bits && regenerated.lookup(bits).size() + !op.use_empty() > 1)
      return emitError(bits) << "its users need it split in different ways; give each of them a "
                                "te.random_bits with a stream of its own";
    if (op.use_empty())
      op.erase();
  }
  return success();
}
