#include "Fusion.h"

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

static bool isRehearsedAmax(OpOperand &operand) {
  auto read = dyn_cast<ReadScaleOp>(operand.getOwner());
  return read && operand.get().getDefiningOp<AmaxOp>() && operand.get() == read.getAmax() &&
         isRehearsed(read);
}

/// Whether `op` records pending amaxes that no tile op reads: in one kernel, the two would race.
static bool recordsUnseen(Operation *op) {
  auto record = dyn_cast<RecordAmaxOp>(op);
  return record && llvm::none_of(getFirstHistory(record).getUsers(), [](Operation *user) {
           return isView(user) || (isTileOp(user) && !isa<RecordAmaxOp, ReadScaleOp>(user));
         });
}

/// The op that could hand an operand to its user within a kernel, if there is one.
static Operation *getFusableProducer(OpOperand &operand) {
  Value value = Origin(operand.get()).source;
  Operation *producer = value.getDefiningOp(), *user = operand.getOwner();
  if (!producer || !isTileOp(user))
    return nullptr;
  if (isMatrixOperand(operand))
    return isStreamed(value) ? producer : nullptr;
  if (!isScaleOperand(operand) || (countGroups(operand.get()) != 0 && value != operand.get()))
    return nullptr;
  return (isa<AmaxOp>(producer) ? recordsUnseen(user) : isRepeatable(producer)) ? producer
                                                                                : nullptr;
}

static int64_t getBytes(Value value) { return getStorage(value.getType()).front().bytes; }

Fusion::Fusion(Block &block, const Target &target)
    : target(target),
      partitioner({[this](OpOperand &operand) { return staysInRegisters(operand); }}) {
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

int64_t Fusion::getEarliestWave(OpOperand &operand) const {
  if (isRehearsedAmax(operand))
    return 0;
  if (Operation *producer = getFusableProducer(operand))
    return waves.at(producer);
  Value value = operand.get();
  if (isHistoryOperand(operand))
    value = getFirstHistory(cast<RecordAmaxOp>(operand.getOwner()));
  while (value.getDefiningOp() && isView(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  Operation *producer = value.getDefiningOp();
  if (!producer)
    return 0;
  int64_t wave = waves.at(producer);
  // A table is too small to be worth a wave: that would part a cast from what computes its input.
  if (isa<GroupsType>(value.getType()))
    return wave;
  for (auto record = dyn_cast<RecordAmaxOp>(producer); record; record = getPreviousRecord(record))
    wave = std::max(wave, waves.at(record));
  return wave + 1;
}

bool Fusion::staysInRegisters(OpOperand &operand) const {
  Operation *producer = getFusableProducer(operand);
  return producer && (isRepeatable(producer) || waves.at(producer) == waves.at(operand.getOwner()));
}

bool kernel::needsTransposedBody(Operation *op) {
  if (auto amax = dyn_cast<AmaxOp>(op))
    return amax.getHadamard();
  auto quantize = dyn_cast<BlockQuantizeOp>(op);
  if (!quantize)
    return false;
  QuantizedType type = quantize.getCopy().getType();
  return type.isTransposed() && (!type.getScaleType().isF32() || !type.hasSquareBlocks());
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
  return constraints;
}

StringRef Fusion::whyIllegal(Operation *op, const std::optional<Partition> &partition) const {
  if (!partition)
    return "they divide the matrix in different ways";
  ScheduleConstraints constraints = getCastConstraints(op);
  // A rowwise copy goes where its columnwise twin must, so that one read serves both.
  if (auto quantize = dyn_cast<BlockQuantizeOp>(op))
    constraints.transposedBodies |=
        llvm::any_of(quantize.getInput().getUsers(), needsTransposedBody);
  for (Partition::Span span : partition->spans) {
    constraints.columns = span.end - span.begin;
    constraints.segment = span.segment;
    constraints.sumsSegments = span.sumsSegments;
    if (StringRef reason = constraints.whyIllegal(target); !reason.empty() && span.segment)
      return reason;
  }
  return {};
}

void Fusion::assignWave(Operation *op) {
  int64_t wave = 0;
  for (OpOperand &operand : op->getOpOperands())
    wave = std::max(wave, getEarliestWave(operand));
  waves[op] = wave;
  if (!isTileOp(op))
    return;

  // Passes recurse along a chain, and a thread has to hold its values.
  constexpr int64_t kLongestChain = 64;
  int64_t depth = 1;
  for (OpOperand &operand : op->getOpOperands())
    if (staysInRegisters(operand))
      depth = std::max(depth, 1 + depths.lookup(getFusableProducer(operand)));
  depths[op] = depth;
  StringRef reason = depth > kLongestChain ? "a kernel takes a chain of at most 64 ops"
                                           : whyIllegal(op, partitioner.of(op));
  if (reason.empty() || llvm::none_of(op->getOpOperands(), [&](OpOperand &operand) {
        return staysInRegisters(operand);
      }))
    return;
  ++waves[op];
  depths[op] = 1;
  declined.emplace_back(op, reason);
}

/// An op that waits but computes its input again has lost no fusion.
void Fusion::reportDeclined() const {
  for (auto [op, reason] : declined) {
    Scope scope = getScope(groups[groupIndices.at(op)]);
    if (llvm::none_of(op->getOpOperands(), [&](OpOperand &operand) {
          return isMatrixOperand(operand) && scope.isFused(operand) &&
                 !isRepeatable(getFusableProducer(operand));
        }))
      op->emitRemark() << "declined to fuse " << getShortName(op)
                       << " with what computes its input: " << reason;
  }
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
      classes.unionSets(firstToTouch.try_emplace({waves.at(&op), value}, &op).first->second, &op);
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
  SmallVector<Operation *> waiting;
  for (Operation &op : block) {
    if (isView(&op))
      continue;
    for (OpOperand &operand : op.getOpOperands()) {
      if (!isa<RankedTensorType, QuantizedType, GroupsType>(operand.get().getType()) ||
          staysInRegisters(operand) || isRehearsedAmax(operand))
        continue;
      if (isa<QuantizeOp, BlockQuantizeOp, AmaxOp>(op) && getFusableProducer(operand))
        waiting.push_back(&op);
      else
        stored.insert(resolveView(operand.get()).source);
    }
  }
  for (Operation *cast : waiting)
    repeatOrStore(cast);
}

static bool hasLongRows(NormOp norm) {
  int64_t width = getColumns(norm.getGamma().getType());
  return width > kLongestShortSegment && width == getColumns(norm.getType());
}

/// A cast that has to wait either reads its input, which the first pass then has to write, or reads
/// whatever the first pass computed that from. Norms then reuse the first pass's statistics.
void Fusion::repeatOrStore(Operation *cast) {
  Value input = Origin(cast->getOperand(0)).source;
  if (isStored(input))
    return;
  auto isFused = [&](OpOperand &operand) {
    return operand.getOwner() == cast ||
           (staysInRegisters(operand) && !isStored(Origin(operand.get()).source));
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
  Partitioner trial(
      {isFused, [](NormOp norm) { return hasLongRows(norm) ? norm.getResult() : Value(); }});
  bool isCheaper = llvm::sum_of(llvm::map_range(leaves, getBytes)) <= 2 * getBytes(input);
  if (!isCheaper || !whyIllegal(cast, trial.of(cast)).empty()) {
    stored.insert(input);
    return;
  }
  groups[groupIndices.at(cast)].repeated.insert_range(cone);
  for (Operation *op : cone) {
    auto norm = dyn_cast<NormOp>(op);
    if (!norm || !hasLongRows(norm) || statistics.contains(norm))
      continue;
    OpBuilder builder(norm.getContext());
    Shape shape = getRowShape(norm.getType());
    shape.push_back({norm.getKind() == NormKind::Layer ? 2 : 1});
    statistics[norm] = UnrealizedConversionCastOp::create(
        builder, norm.getLoc(), getTensorType(shape, builder.getF32Type()), ValueRange());
  }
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

Value Fusion::getStatistics(NormOp norm) const {
  auto found = statistics.find(norm);
  return found == statistics.end() ? Value() : found->second.get().getResult(0);
}

Scope Fusion::getScope(const FusionGroup &group) const {
  auto isFused = [this, &group](OpOperand &operand) {
    Operation *producer = getFusableProducer(operand);
    if (!producer)
      return false;
    return isRepeatable(producer) || group.members.contains(producer) ||
           (group.repeated.contains(producer) && !isStored(producer->getResult(0)) &&
            (group.members.contains(operand.getOwner()) || staysInRegisters(operand)));
  };
  return {isFused, [this, &group](NormOp norm) {
            return group.members.contains(norm) ? Value() : getStatistics(norm);
          }};
}
