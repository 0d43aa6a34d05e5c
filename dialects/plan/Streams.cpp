#include "dialects/plan/Streams.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::plan;

static int64_t getCount(Operation *op, StringRef name) {
  auto count = op->getAttrOfType<IntegerAttr>(name);
  return count ? count.getValue().getSExtValue() : 0;
}

int64_t plan::getStream(Operation *command) { return getCount(command, kStreamAttr); }

int64_t plan::getSpareSms(Operation *command) { return getCount(command, kSpareSmsAttr); }

void plan::setStream(Operation *command, int64_t stream) {
  if (stream == 0)
    command->removeAttr(kStreamAttr);
  else
    command->setAttr(kStreamAttr, Builder(command).getI64IntegerAttr(stream));
}

/// The pieces through which `value` lies in its buffer, from the outermost in.
static SmallVector<PieceOp, 2> getPieces(Value value) {
  SmallVector<PieceOp, 2> pieces;
  for (value = getMemory(value); auto piece = value.getDefiningOp<PieceOp>();
       value = piece.getBuffer())
    pieces.insert(pieces.begin(), piece);
  return pieces;
}

/// Whether the two have a byte in common on any rank.
static bool intersect(Value lhs, Value rhs) {
  if (getBuffer(lhs) != getBuffer(rhs))
    return false;
  for (auto [left, right] : llvm::zip(getPieces(lhs), getPieces(rhs))) {
    if (left.getRanks() != right.getRanks() || left.getStep() != right.getStep() ||
        std::max(left.getBytes(), right.getBytes()) > left.getStep())
      break;
    if (left.getShift() != right.getShift())
      return false;
  }
  return true;
}

static bool onlyRaises(Operation *command, Value memory) {
  auto raised = command->getAttrOfType<DenseI64ArrayAttr>(kRaisesAttr);
  return raised && llvm::all_of(command->getOpOperands(), [&](OpOperand &operand) {
           return operand.get() != memory ||
                  llvm::is_contained(raised.asArrayRef(), operand.getOperandNumber());
         });
}

bool plan::dependOnEachOther(Operation *lhs, Operation *rhs) {
  SmallVector<Access> others = getAccesses(rhs);
  for (Access access : getAccesses(lhs))
    for (Access other : others)
      if ((access.writes || other.writes) && intersect(access.memory, other.memory) &&
          !(onlyRaises(lhs, access.memory) && onlyRaises(rhs, other.memory)))
        return true;
  return false;
}

static void keepLater(PerStream &commands, const PerStream &others) {
  for (auto [own, theirs] : llvm::zip_equal(commands, others))
    own = std::max(own, theirs);
}

PerStream HazardTracker::add(Operation *command) {
  SmallVector<Access> accesses = getAccesses(command);
  PerStream hazards = kNoCommands;
  for (auto [value, writes] : accesses)
    for (const Touches &earlier : touches[getBuffer(value)])
      if (intersect(value, earlier.memory))
        keepLater(hazards, onlyRaises(command, value) ? earlier.besidesRaising
                           : writes                   ? earlier.any
                                                      : earlier.writes);

  int64_t stream = getStream(command);
  for (auto [value, writes] : accesses) {
    Value memory = getMemory(value);
    SmallVectorImpl<Touches> &known = touches[getBuffer(memory)];
    Touches *own = llvm::find_if(known, [&](const Touches &each) { return each.memory == memory; });
    if (own == known.end())
      own = &known.emplace_back(Touches{memory});
    own->any[stream] = count;
    if (writes)
      own->writes[stream] = count;
    if (!onlyRaises(command, value))
      own->besidesRaising[stream] = count;
  }
  ++count;
  return hazards;
}

void StreamOrder::Knowledge::learn(const Knowledge &other) {
  followsCaller |= other.followsCaller;
  keepLater(finished, other.finished);
}

StreamOrder::StreamOrder(EntryOp entry) {
  std::array<Knowledge, kStreams> known;
  known[0].followsCaller = true;
  DenseMap<Value, Knowledge> events;
  for (Operation &op : *entry.getBody()) {
    if (auto signal = dyn_cast<SignalOp>(op)) {
      events[signal.getEvent()] = known[signal.getStream()];
    } else if (auto wait = dyn_cast<WaitOp>(op)) {
      known[wait.getStream()].learn(events[wait.getEvent()]);
    } else if (isCommand(&op)) {
      int64_t stream = getStream(&op), index = std::ssize(commands);
      starts.push_back(known[stream]);
      known[stream].finished[stream] = index;
      commands.push_back(&op);
      streams.push_back(stream);
      commandsOf[stream].push_back(index);
    }
  }
  starts.push_back(known[0]);
}

void StreamOrder::addWait(int64_t command, int64_t earlier) {
  Knowledge learnt;
  learnt.followsCaller = true;
  if (earlier >= 0) {
    learnt = starts[earlier];
    learnt.finished[streams[earlier]] = earlier;
  }
  starts[command].learn(learnt);
}

int64_t StreamOrder::findUnfinished(const PerStream &earlier, int64_t command) const {
  int64_t last = -1;
  for (auto [candidate, finished] : llvm::zip_equal(earlier, starts[command].finished))
    if (candidate > finished)
      last = std::max(last, candidate);
  return last;
}

int64_t StreamOrder::getLastOverlap(int64_t command) const {
  int64_t last = command;
  for (ArrayRef<int64_t> own : commandsOf)
    if (const int64_t *after =
            llvm::partition_point(own, [&](int64_t other) { return !precedes(command, other); });
        after != own.begin())
      last = std::max(last, after[-1]);
  return last;
}

SmallVector<Operation *> StreamOrder::getAwaited(int64_t command) const {
  int64_t stream = getStream(commands[command]), previous = starts[command].finished[stream];
  SmallVector<Operation *> awaited;
  for (int64_t other : starts[command].finished)
    if (other >= 0 && other != previous && (previous < 0 || !precedes(other, previous)))
      awaited.push_back(commands[other]);
  return awaited;
}

LogicalResult plan::verifyCounts(Operation *command) {
  constexpr int64_t kMostSpareSms = 1024;
  for (auto [name, most] : {std::pair(kStreamAttr, kStreams - 1), {kSpareSmsAttr, kMostSpareSms}}) {
    Attribute attribute = command->getAttr(name);
    auto count = dyn_cast_if_present<IntegerAttr>(attribute);
    if (attribute && (!count || !count.getType().isInteger(64) || count.getValue().ugt(most)))
      return command->emitOpError("has ") << name << " = " << attribute << "; use 0 to " << most;
  }
  return success();
}

LogicalResult plan::verifyOrder(const StreamOrder &order) {
  if (order.isSequential())
    return success();
  ArrayRef<Operation *> commands = order.getCommands();
  int64_t end = std::ssize(commands);
  HazardTracker hazards;
  for (int64_t index : llvm::seq(end)) {
    Operation *command = commands[index];
    // (C6)
    if (int64_t earlier = order.findUnfinished(hazards.add(command), index); earlier >= 0) {
      InFlightDiagnostic error = command->emitOpError("may run beside ")
                                 << commands[earlier]->getAttr("label")
                                 << ", and one writes bytes that the other touches; stream "
                                 << getStream(command) << " must wait for stream "
                                 << getStream(commands[earlier]);
      error.attachNote(commands[earlier]->getLoc()) << "the other command";
      return error;
    }
    // (C7)
    if (!order.followsCaller(index))
      return command->emitOpError("may start before the entry does; stream ")
             << getStream(command) << " must wait for stream 0";
    if (!order.precedes(index, end))
      return command->emitOpError("may outlast the entry; stream 0 must wait for stream ")
             << getStream(command);
  }
  return success();
}
