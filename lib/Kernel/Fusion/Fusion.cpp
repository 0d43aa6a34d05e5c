#include "Fusion.h"

#include "te/Support/Remarks.h"
#include "llvm/ADT/EquivalenceClasses.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::kernel;

Fusion::Fusion(Block &block, const Target &target)
    : target(target), histories(block),
      partitioner([this](OpOperand &operand) { return staysInRegisters(operand); }) {
  for (Operation &op : block)
    assignWave(&op);
  formGroups(block);
  findStoredValues(block);
  placeStoredRepeatables(block);
  reportDeclined();
  llvm::sort(groups, [&](const FusionGroup &a, const FusionGroup &b) {
    Operation *first = a.members.front(), *second = b.members.front();
    int64_t lead = waves.at(second) - waves.at(first);
    return lead != 0 ? lead > 0 : first->isBeforeInBlock(second);
  });
}

/// The op that could hand an operand to its user within a kernel, if there is one.
Operation *Fusion::getFusableProducer(OpOperand &operand) const {
  Value value = Origin(operand.get()).source;
  Operation *producer = value.getDefiningOp(), *user = operand.getOwner();
  if (!producer || !isTileOp(producer) || !isTileOp(user))
    return nullptr;
  Mapping mapping = getMapping(operand);
  // A cast's scale may be rehearsed, which only the cast's own kernel can do.
  if (chainStarts.contains(user) && (mapping != Mapping::Scalar || isa<MapOp>(user)))
    return nullptr;
  bool isFusable = false;
  if (isMatrixOperand(operand))
    isFusable = isStreamed(value);
  else if (value != operand.get() || mapping == Mapping::Opaque)
    isFusable = false;
  else if (mapping == Mapping::PerColumn)
    isFusable = isGenerator(producer);
  else if (auto record = dyn_cast<RecordAmaxOp>(user); record && isa<AmaxOp>(producer))
    isFusable = !histories.getRun(record).isRead;
  else
    isFusable = isRepeatable(producer) && getMapping(cast<OpResult>(value)) == Mapping::Scalar;
  return isFusable ? producer : nullptr;
}

bool Fusion::staysInRegisters(OpOperand &operand) const {
  Operation *producer = getFusableProducer(operand);
  return producer && (isRepeatable(producer) || waves.at(producer) == waves.at(operand.getOwner()));
}

int64_t Fusion::getEarliestWave(OpOperand &operand) const {
  if (isRehearsedAmax(operand))
    return 0;
  if (Operation *producer = getFusableProducer(operand))
    return waves.at(producer);
  Value value = operand.get();
  if (auto record = dyn_cast<RecordAmaxOp>(operand.getOwner());
      record && &operand == &record.getHistoryMutable())
    value = histories.getRun(record).first;
  while (value.getDefiningOp() && isView(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  Operation *producer = value.getDefiningOp();
  if (!producer)
    return 0;
  // A table is too small to be worth a wave: that would part a cast from what computes its input.
  if (isa<GroupsType>(value.getType()))
    return waves.at(producer);
  return (isa<RecordAmaxOp>(producer) ? latestRecords.at(value) : waves.at(producer)) + 1;
}

/// What a cast adds to the constraints of the tile program that computes its input.
static ScheduleConstraints getCastConstraints(Operation *op) {
  ScheduleConstraints constraints;
  constraints.transposedBodies = needsTransposedBody(op);
  if (!isa<QuantizeOp, BlockQuantizeOp>(op))
    return constraints;
  for (Type result : op->getResultTypes()) {
    auto type = dyn_cast<QuantizedType>(result);
    if (type && !constraints.transposedBodies) {
      constraints.transposedStores += type.isTransposed();
      constraints.blockRows = type.isPerTensor() ? 1 : type.getBlockRows();
    }
    if (type && !type.isPerTensor())
      constraints.blockColumns = type.getBlockColumns();
  }
  // A rowwise copy goes where its columnwise twin must, so that one read serves both.
  if (auto quantize = dyn_cast<BlockQuantizeOp>(op))
    constraints.transposedBodies |=
        llvm::any_of(quantize.getInput().getUsers(), needsTransposedBody);
  return constraints;
}

StringRef Fusion::whyIllegal(Operation *op, const std::optional<Partition> &partition) const {
  if (!partition)
    return "they divide the matrix in different ways";
  if (llvm::none_of(partition->spans, [](Partition::Span span) { return span.segment != 0; }))
    return {};
  ScheduleConstraints constraints = getCastConstraints(op);
  constraints.held = partition->held;
  constraints.canRunInChunks = partition->canRunInChunks;
  for (Partition::Span span : partition->spans) {
    constraints.columns = span.end - span.begin;
    constraints.segment = span.segment;
    constraints.reducesRows = span.reducesRows;
    if (StringRef obstacle = constraints.whyIllegal(target); !obstacle.empty() && span.segment)
      return obstacle;
  }
  return {};
}

void Fusion::assignWave(Operation *op) {
  auto startAtEarliest = [&] {
    int64_t wave = 0;
    for (OpOperand &operand : op->getOpOperands())
      wave = std::max(wave, getEarliestWave(operand));
    waves[op] = wave;
  };
  startAtEarliest();
  if (!isTileOp(op))
    return;

  int64_t depth = 1;
  bool fusesMatrix = false;
  for (OpOperand &operand : op->getOpOperands()) {
    if (!staysInRegisters(operand))
      continue;
    Operation *producer = getFusableProducer(operand);
    depth = std::max(depth, 1 + depths.lookup(producer));
    fusesMatrix |= !isRepeatable(producer);
  }
  auto isFusedAtFullWidth = [&](OpOperand &operand) {
    if (getMapping(operand) != Mapping::Full || !staysInRegisters(operand))
      return false;
    std::optional<Partition> partition = partitioner.of(getFusableProducer(operand));
    return !partition || partition->stretch == 1;
  };
  StringRef obstacle;
  if (fusesMatrix && depth <= kLongestChain)
    obstacle = whyIllegal(op, partitioner.of(op));
  if (depth > kLongestChain) {
    obstacle = "a kernel takes a chain of at most 64 ops";
    chainStarts.insert(op);
    startAtEarliest();
    depth = 1;
  } else if (!obstacle.empty()) {
    // Next to nothing is lost if only a few numbers for each row go through memory.
    if (llvm::none_of(op->getOpOperands(), isFusedAtFullWidth))
      obstacle = {};
    ++waves[op];
    partitioner.forget(op);
    depth = 1;
  }
  depths[op] = depth;
  if (!obstacle.empty() && llvm::any_of(op->getOpOperands(), isMatrixOperand))
    obstacles.emplace_back(op, obstacle);

  if (auto record = dyn_cast<RecordAmaxOp>(op)) {
    int64_t &latest = latestRecords[histories.getRun(record).last];
    latest = std::max(latest, waves.at(op));
  }
}

/// An op that waits but computes its input again has lost no fusion.
void Fusion::reportDeclined() const {
  for (auto [op, obstacle] : obstacles) {
    Scope isFused = getScope(groups[groupIndices.at(op)]);
    if (llvm::none_of(op->getOpOperands(), [&](OpOperand &operand) {
          return isMatrixOperand(operand) && isFused(operand) &&
                 !isRepeatable(getFusableProducer(operand));
        }))
      emitRemark(op->getLoc(), RemarkKind::DeclinedFusion)
          << "declined to fuse " << getShortName(op)
          << " with what computes its input: " << obstacle;
  }
}

void Fusion::formGroups(Block &block) {
  // Ops that only load the same matrix, such as the casts of a weight that many layers share, save
  // little more by being more.
  constexpr int64_t kMostSharingLoad = 48;
  struct Touch {
    Operation *first;
    int64_t loads = 0;
  };
  llvm::EquivalenceClasses<Operation *> classes;
  DenseMap<std::pair<int64_t, Value>, Touch> touches;
  SmallVector<Operation *> ops;
  for (Operation &op : block) {
    if (!isTileOp(&op) || isRepeatable(&op))
      continue;
    ops.push_back(&op);
    auto touch = [&](Value value, bool isLoaded) {
      Touch &known = touches.try_emplace({waves.at(&op), value}, Touch{&op}).first->second;
      if (isLoaded && ++known.loads > kMostSharingLoad)
        known = {&op};
      classes.unionSets(known.first, &op);
    };
    for (Value result : op.getResults())
      touch(result, /*isLoaded=*/false);
    for (OpOperand &operand : op.getOpOperands()) {
      Operation *producer = getFusableProducer(operand);
      bool isFused = staysInRegisters(operand);
      if (isFused ? !isRepeatable(producer) : producer || getMapping(operand) == Mapping::Full)
        touch(resolveView(operand.get()).source, !isFused);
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

/// A scale that is saved for backward is stored by a kernel that uses it anyway.
void Fusion::placeStoredRepeatables(Block &block) {
  for (Operation &op : block) {
    if (!isRepeatable(&op) ||
        llvm::none_of(op.getResults(), [&](Value result) { return isStored(result); }))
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

Scope Fusion::getScope(const FusionGroup &group) const {
  return [this, &group](OpOperand &operand) {
    Operation *producer = getFusableProducer(operand);
    return producer &&
           (isRepeatable(producer) || group.members.contains(producer) ||
            (group.repeated.contains(producer) && !isStored(Origin(operand.get()).source)));
  };
}
