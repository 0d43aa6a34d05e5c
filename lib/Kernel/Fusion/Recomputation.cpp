// An op that waits for a later wave either loads its input, which the earlier kernel then has to
// store, or computes it again from what that kernel loaded. The results of long reductions are
// always stored: they are a few numbers for each row, and spare the later kernel whole rows.

#include "Fusion.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

static int64_t getBytes(Value value) { return getStorage(value.getType()).front().bytes; }

void Fusion::findStoredValues(Block &block) {
  SmallVector<OpOperand *> waiting;
  for (Operation &op : block) {
    if (isView(&op))
      continue;
    for (OpOperand &operand : op.getOpOperands()) {
      if (!isa<RankedTensorType, QuantizedType, GroupsType>(operand.get().getType()) ||
          staysInRegisters(operand) || isRehearsedAmax(operand))
        continue;
      if (isMatrixOperand(operand) && getFusableProducer(operand))
        waiting.push_back(&operand);
      else
        stored.insert(resolveView(operand.get()).source);
    }
  }
  // Casts go by what the other ops have stored. Nothing follows a cast in its kernel, so the
  // operands in each cone are still decided before it.
  for (bool casts : {false, true})
    for (OpOperand *operand : waiting)
      if (isCast(operand->getOwner()) == casts)
        repeatOrStore(*operand);
}

bool Fusion::followsLongReduction(Value value) {
  std::optional<Partition> partition = partitioner.of(value.getDefiningOp());
  return partition && partition->stretch > kLongestShortSegment;
}

/// There is none if it would be too large for one kernel.
std::optional<Fusion::Cone> Fusion::findCone(Value value) {
  Cone cone;
  cone.ops.insert(value.getDefiningOp());
  for (size_t next = 0; next < cone.ops.size(); ++next) {
    if (next >= 2 * kLongestChain)
      return std::nullopt;
    for (OpOperand &operand :
         llvm::make_filter_range(cone.ops[next]->getOpOperands(), isMatrixOperand)) {
      Operation *producer = getFusableProducer(operand);
      Value source = Origin(operand.get()).source;
      if (producer && isRepeatable(producer))
        continue;
      if (producer && !isStored(source) && !followsLongReduction(source)) {
        cone.ops.insert(producer);
        continue;
      }
      if (producer)
        cone.rowValues.insert(source);
      // A few numbers for each row cost next to nothing.
      if (getMapping(operand) == Mapping::Full)
        cone.leaves.insert(operand.get());
    }
  }
  return cone;
}

/// Whether `user`, and all that follows it in its kernel, can still be scheduled with the cone.
bool Fusion::canRepeat(const Cone &cone, Operation *user) {
  Scope isFusedAlready = getScope(groups[groupIndices.at(user)]);
  Partitioner trial([&](OpOperand &operand) {
    Value source = Origin(operand.get()).source;
    return isFusedAlready(operand) || (cone.ops.contains(getFusableProducer(operand)) &&
                                       !isStored(source) && !cone.rowValues.contains(source));
  });
  SetVector<Operation *> affected;
  affected.insert(user);
  for (size_t next = 0; next < affected.size(); ++next) {
    Operation *op = affected[next];
    if (!isView(op) && !whyIllegal(op, trial.of(op)).empty())
      return false;
    for (OpOperand &use : op->getUses())
      if (isView(use.getOwner()) || (isMatrixOperand(use) && staysInRegisters(use)))
        affected.insert(use.getOwner());
  }
  return true;
}

void Fusion::repeatOrStore(OpOperand &operand) {
  Value input = Origin(operand.get()).source;
  if (isStored(input))
    return;
  Operation *user = operand.getOwner();
  auto isCheaper = [&](const Cone &cone) {
    // Storing costs a write and a read. A cast wins a tie, since it then takes no more memory.
    int64_t gain = 2 * getBytes(input) - llvm::sum_of(llvm::map_range(cone.leaves, getBytes));
    auto isInside = [&](Operation *reader) { return reader == user || cone.ops.contains(reader); };
    return gain > 0 || (gain == 0 && isCast(user)) || llvm::all_of(cone.ops, [&](Operation *op) {
             return llvm::all_of(op->getUsers(), isInside);
           });
  };
  std::optional<Cone> cone = followsLongReduction(input) ? std::nullopt : findCone(input);
  if (!cone || !isCheaper(*cone) || !canRepeat(*cone, user)) {
    stored.insert(input);
    return;
  }
  groups[groupIndices.at(user)].repeated.insert_range(cone->ops);
  stored.insert_range(cone->rowValues);
}
