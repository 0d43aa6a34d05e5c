// Values that the program makes of nothing, such as positions and masks. They are first taken to be
// whole, and are made again for each split that a user asks for.

#include "Sharder.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::shard;

bool Sharder::generates(Operation *op) const {
  if (isa<ReshapeOp>(op))
    return isGenerated(op->getOperand(0));
  const OpMapping *mapping = findMapping(op);
  // A seed or an integer scalar is the same for all elements, and wants no gradient.
  return mapping && !isa<ReduceOp>(op) &&
         llvm::all_of(op->getOpOperands(), [&](OpOperand &operand) {
           Mapping kind = mapping->operands[operand.getOperandNumber()].kind;
           return isGenerated(operand.get()) ||
                  ((kind == Mapping::Scalar || kind == Mapping::Opaque) &&
                   !isFloatTensor(operand.get().getType()));
         });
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
