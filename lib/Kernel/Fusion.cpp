#include "Fusion.h"

#include "Schedule.h"
#include "llvm/ADT/EquivalenceClasses.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

static RecordAmaxOp getPreviousRecord(RecordAmaxOp record) {
  Value history = record.getHistory();
  return history.hasOneUse() ? history.getDefiningOp<RecordAmaxOp>() : nullptr;
}

Value kernel::getFirstHistory(RecordAmaxOp record) {
  while (RecordAmaxOp previous = getPreviousRecord(record))
    record = previous;
  return record.getHistory();
}

Value kernel::getLastHistory(RecordAmaxOp record) {
  while (record->hasOneUse() && isa<RecordAmaxOp>(*record->user_begin()))
    record = cast<RecordAmaxOp>(*record->user_begin());
  return record;
}

static bool isHistoryOperand(OpOperand &operand) {
  auto record = dyn_cast<RecordAmaxOp>(operand.getOwner());
  return record && &operand == &record.getHistoryMutable();
}

/// The op that could hand an operand to its user within a kernel, if there is one.
static Operation *getFusableProducer(OpOperand &operand) {
  Value value = skipReshapes(operand.get());
  Operation *producer = value.getDefiningOp(), *user = operand.getOwner();
  if (!producer || !isTileOp(user))
    return nullptr;
  if (isMatrixOperand(operand))
    return isStreamed(value) ? producer : nullptr;
  bool isScalar = isa<RankedTensorType>(value.getType()) && getShape(value.getType()).empty();
  bool fuses = isa<AmaxOp>(producer) ? isa<RecordAmaxOp>(user) : isScalar && isRepeatable(producer);
  return fuses ? producer : nullptr;
}

static int64_t getBytes(Value value) { return getStorage(value.getType()).front().bytes; }

Fusion::Fusion(Block &block, const Target &target) : target(target) {
  for (Operation &op : block)
    assignStage(&op);
  formGroups(block);
  findStoredValues(block);
  placeStoredRepeatables(block);
  llvm::sort(groups, [&](const Group &a, const Group &b) {
    Operation *first = a.members.front(), *second = b.members.front();
    int64_t lead = stages.at(second) - stages.at(first);
    return lead != 0 ? lead > 0 : first->isBeforeInBlock(second);
  });
}

int64_t Fusion::getEarliestStage(OpOperand &operand) const {
  if (Operation *producer = getFusableProducer(operand))
    return stages.at(producer);
  Value value = operand.get();
  if (isHistoryOperand(operand))
    value = getFirstHistory(cast<RecordAmaxOp>(operand.getOwner()));
  while (value.getDefiningOp() && isView(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  Operation *producer = value.getDefiningOp();
  if (!producer)
    return 0;
  int64_t stage = stages.at(producer);
  for (auto record = dyn_cast<RecordAmaxOp>(producer); record; record = getPreviousRecord(record))
    stage = std::max(stage, stages.at(record));
  return stage + 1;
}

bool Fusion::staysInRegisters(OpOperand &operand) const {
  Operation *producer = getFusableProducer(operand);
  return producer &&
         (isRepeatable(producer) || stages.at(producer) == stages.at(operand.getOwner()));
}

bool Fusion::fitsSharedMemory(Operation *op, const Partition &partition) const {
  bool transposes = isa<QuantizeOp>(op) && llvm::any_of(op->getResultTypes(), [](Type type) {
                      return cast<QuantizedType>(type).isColumnwise();
                    });
  return llvm::all_of(partition.spans, [&](Partition::Span span) {
    return canStage(span.segment, transposes, target);
  });
}

void Fusion::assignStage(Operation *op) {
  int64_t stage = 0;
  for (OpOperand &operand : op->getOpOperands())
    stage = std::max(stage, getEarliestStage(operand));
  stages[op] = stage;
  if (!isTileOp(op))
    return;

  auto isFused = [&](OpOperand &operand) { return staysInRegisters(operand); };
  std::optional<Partition> partition = partitioner.of(op, isFused);
  if (partition && fitsSharedMemory(op, *partition))
    return;
  ++stages[op];
  op->emitRemark() << "declined to fuse " << getShortName(op) << " with what computes its input: "
                   << (partition ? "16 whole rows do not fit in shared memory to be transposed"
                                 : "they divide the matrix in different ways");
}

void Fusion::formGroups(Block &block) {
  llvm::EquivalenceClasses<Operation *> classes;
  DenseMap<std::pair<int64_t, Value>, Operation *> firstToTouch;
  SmallVector<Operation *> ops;
  for (Operation &op : block) {
    if (!isTileOp(&op) || isRepeatable(&op))
      continue;
    ops.push_back(&op);
    auto touch = [&](Value value) {
      classes.unionSets(firstToTouch.try_emplace({stages.at(&op), value}, &op).first->second, &op);
    };
    touch(op.getResult(0));
    for (OpOperand &operand : op.getOpOperands()) {
      Operation *producer = getFusableProducer(operand);
      if (producer ? !isRepeatable(producer) : isMatrixOperand(operand))
        touch(resolveView(operand.get()).source);
    }
  }
  DenseMap<Operation *, size_t> leaders;
  for (Operation *op : ops) {
    auto [entry, isNew] = leaders.try_emplace(classes.getLeaderValue(op), groups.size());
    if (isNew)
      groups.emplace_back();
    groups[entry->second].members.insert(op);
    groupIndices[op] = entry->second;
  }
}

void Fusion::findStoredValues(Block &block) {
  SmallVector<QuantizeOp> waiting;
  for (Operation &op : block) {
    if (isView(&op))
      continue;
    for (OpOperand &operand : op.getOpOperands()) {
      if (!isa<RankedTensorType, QuantizedType>(operand.get().getType()) ||
          staysInRegisters(operand))
        continue;
      if (isa<QuantizeOp>(op) && getFusableProducer(operand))
        waiting.push_back(cast<QuantizeOp>(op));
      else
        stored.insert(resolveView(operand.get()).source);
    }
  }
  for (QuantizeOp quantize : waiting)
    repeatOrStore(quantize);
}

/// A quantizer that waits for its scale either reads its input, which the first pass then has to
/// write, or reads whatever the first pass computed that from.
void Fusion::repeatOrStore(QuantizeOp quantize) {
  Value input = skipReshapes(quantize.getInput());
  if (isStored(input))
    return;
  auto isFused = [&](OpOperand &operand) {
    return staysInRegisters(operand) && !isStored(skipReshapes(operand.get()));
  };
  SetVector<Operation *> cone;
  DenseSet<Value> leaves;
  cone.insert(input.getDefiningOp());
  for (size_t next = 0; next < cone.size(); ++next) {
    for (OpOperand &operand :
         llvm::make_filter_range(cone[next]->getOpOperands(), isMatrixOperand)) {
      if (isFused(operand))
        cone.insert(getFusableProducer(operand));
      else
        leaves.insert(operand.get());
    }
  }
  bool isCheaper = llvm::sum_of(llvm::map_range(leaves, getBytes)) <= 2 * getBytes(input);
  if (isCheaper && fitsSharedMemory(quantize, *partitioner.of(cone.front(), isFused)))
    groups[groupIndices.at(quantize)].repeated.insert_range(cone);
  else
    stored.insert(input);
}

/// A scale that is saved for backward is stored by a kernel that uses it anyway.
void Fusion::placeStoredRepeatables(Block &block) {
  for (Operation &op : block) {
    if (!isRepeatable(&op) || !isStored(op.getResult(0)))
      continue;
    auto isGrouped = [&](OpOperand &use) {
      return groupIndices.contains(use.getOwner()) && staysInRegisters(use);
    };
    auto isReturn = [&](OpOperand &use) { return use.getOwner() == block.getTerminator(); };
    auto host = llvm::find_if(op.getUses(), isGrouped);
    if (host != op.use_end() &&
        llvm::all_of(op.getUses(), [&](OpOperand &use) { return isGrouped(use) || isReturn(use); }))
      groups[groupIndices.at(host->getOwner())].members.insert(&op);
    else
      groups.emplace_back().members.insert(&op);
  }
}

bool Fusion::isFused(const Group &group, OpOperand &operand) const {
  Operation *producer = getFusableProducer(operand);
  if (!producer)
    return false;
  return isRepeatable(producer) || group.members.contains(producer) ||
         (group.repeated.contains(producer) && !isStored(producer->getResult(0)) &&
          (isa<QuantizeOp>(operand.getOwner()) || staysInRegisters(operand)));
}
